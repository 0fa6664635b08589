"""`jaxkern.nnx` against Flax's own layers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import jaxkern as jk
import jaxkern.nnx
from support.helpers import assert_alike, assert_same, jit_calling, kernels_in, normal, run
from support.layers import assert_trains_alike, both_layers

RANDOM = nnx.initializers.normal(1.0)

# The models below hold a subclass of a norm, which is left.
pytestmark = pytest.mark.filterwarnings("ignore:swap_norms swapped .* left 1 of [^ ]*Doubled")


def pair(name, features=24, **options):
    """Flax's layer and ours, with the same random parameters."""
    options = {"scale_init": RANDOM, **options}
    if name == "LayerNorm":
        options["bias_init"] = RANDOM
    else:
        options.pop("use_bias", None)
    return [getattr(m, name)(features, rngs=nnx.Rngs(0), **options) for m in (nnx, jaxkern.nnx)]


def leave_uncast(arrays, *, dtype):
    return arrays


def halve_first(arrays, *, dtype):
    return (arrays[0].astype(jnp.float32) / 2, *arrays[1:])


@both_layers
def test_the_constructor_and_parameters_are_the_originals(name):
    original, ours = pair(name, param_dtype=jnp.bfloat16, scale_metadata={"tag": "norm"})
    assert isinstance(ours, type(original))
    jax.tree.map(assert_same, nnx.state(ours), nnx.state(original))
    assert ours.scale.tag == "norm"


@both_layers
@pytest.mark.parametrize(
    "dtype, options",
    [
        ("float32", {}),
        ("float32", {"epsilon": 0.5, "use_fast_variance": False}),
        ("float32", {"use_scale": False}),
        ("float32", {"use_bias": False}),
        ("float32", {"reduction_axes": (0, 2), "use_scale": False, "use_bias": False}),
        ("float32", {"features": 4, "reduction_axes": 1, "feature_axes": -2}),
        ("float32", {"features": 96, "reduction_axes": [2, 1], "feature_axes": (1, -1)}),
        ("float32", {"features": 72, "reduction_axes": (0, 2), "feature_axes": (0, 2)}),
        ("float32", {"dtype": jnp.bfloat16}),
        ("bfloat16", {}),
        ("bfloat16", {"dtype": jnp.bfloat16}),
        ("bfloat16", {"param_dtype": jnp.bfloat16}),
        ("bfloat16", {"dtype": jnp.float16}),
        ("bfloat16", {"dtype": jnp.bfloat16, "promote_dtype": leave_uncast}),
        ("bfloat16", {"epsilon": 1, "promote_dtype": halve_first}),
        ("float16", {"param_dtype": jnp.bfloat16}),
        ("int32", {}),
    ],
    ids=lambda value: re.sub(r" at 0x\w+", "", str(value)),  # workers must agree on them
)
def test_the_kernel_gives_the_originals_result(rng, name, dtype, options):
    original, ours = pair(name, **options)
    x = jnp.asarray(normal(rng, (3, 4, 24), dtype, scale=3))
    assert_alike(jit_calling("norm", lambda x: ours(x), x)(x), original(x))


@both_layers
def test_f64_parameters_make_the_arithmetic_f64(rng, x64, name):
    original, ours = pair(name, param_dtype=jnp.float64)
    x = jnp.asarray(normal(rng, (3, 24), "bfloat16"))
    assert_alike(jit_calling("norm", lambda x: ours(x), x)(x), original(x))


@both_layers
@pytest.mark.parametrize(
    "dtype, options, call",
    [
        ("float32", {}, {"mask": np.arange(24) % 3 > 0}),
        ("float32", {"axis_name": "shards"}, {}),
        ("float32", {"reduction_axes": (0, 1)}, {}),
        ("float32", {"reduction_axes": 0}, {}),
        ("float32", {"epsilon": jnp.float32(0.5)}, {}),
        ("complex64", {}, {}),
    ],
    ids=["mask", "axis_name", "more axes", "other axes", "array epsilon", "complex"],
)
def test_other_options_run_the_originals_code(rng, name, dtype, options, call):
    original, _ = pair(name, use_fast_variance=False, **options)
    _, ours = pair(name, **options)
    x = jnp.asarray(normal(rng, (3, 4, 24), dtype))
    expected, actual = (
        jax.jit(jax.vmap(lambda x, layer=layer: layer(x, **call), axis_name="shards"))
        .lower(x)
        .compile()
        for layer in (original, ours)
    )
    assert not kernels_in(actual)
    np.testing.assert_array_equal(actual(x), expected(x), strict=True)


@pytest.mark.parametrize("mask", [None, np.ones(4, bool)], ids=["kernel", "masked"])
def test_the_variance_is_stable(mask):
    layer = jaxkern.nnx.LayerNorm(4, use_fast_variance=True, rngs=nnx.Rngs(0))
    y = run("norm" if mask is None else "", lambda x: layer(x, mask=mask), 40000 + jnp.arange(4.0))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    assert layer.use_fast_variance


@both_layers
def test_the_wrong_width_fails_as_in_the_original(name):
    for layer in pair(name):
        with pytest.raises(TypeError, match="cannot reshape"):
            layer(jnp.ones((2, 23)))


@both_layers
def test_a_widened_input_is_saved_narrow(name):
    _, layer = pair(name)
    x = jnp.ones((64, 24), jnp.bfloat16)
    saved = jax.tree.leaves(jax.vjp(layer, x)[1])
    assert x.nbytes <= sum(array.nbytes for array in saved) < 1.5 * x.nbytes


@pytest.mark.parametrize(
    "dtype, options, kernel",
    [
        ("bfloat16", {"epsilon": 0.5}, "group_norm"),
        ("float32", {"dtype": jnp.bfloat16, "use_bias": False}, "group_norm"),
        ("float32", {"reduction_axes": -1}, ""),
    ],
    ids=["widened", "narrowed", "other axes"],
)
def test_a_group_norm_gives_the_originals_result(rng, dtype, options, kernel):
    original = nnx.GroupNorm(24, None, 6, use_fast_variance=False, rngs=nnx.Rngs(0), **options)
    nnx.update(original, jax.tree.map(lambda p: normal(rng, p.shape), nnx.state(original)))
    ours, x = jaxkern.nnx.swap_norms(original), normal(rng, (3, 4, 24), dtype, scale=3)
    assert type(ours) is jaxkern.nnx.GroupNorm
    compiled = jax.jit(lambda x: ours(x)).lower(x).compile()
    assert kernels_in(compiled) == set(kernel.split())
    assert_alike(compiled(x), original(x))  # under jit, a GPU would skip its cast to bf16


class Doubled(nnx.LayerNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first = nnx.LayerNorm(16, scale_init=RANDOM, rngs=rngs)
        self.tied = self.first
        self.layers = nnx.Sequential(
            nnx.Linear(16, 16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs), Doubled(16, rngs=rngs)
        )
        self.groups = nnx.GroupNorm(16, 2, scale_init=RANDOM, rngs=rngs)
        self.stacked = nnx.vmap(lambda key: nnx.RMSNorm(16, scale_init=RANDOM, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )

    def __call__(self, x):
        x = self.tied(x + self.layers(self.groups(self.first(x))))
        return nnx.scan(lambda x, norm: x + norm(x), out_axes=nnx.Carry)(x, self.stacked)


def test_swapping_replaces_every_norm_in_a_copy():
    model = Model(0)
    swapped = jaxkern.nnx.swap_norms(model)
    assert type(swapped.first) is jaxkern.nnx.LayerNorm
    assert swapped.tied is swapped.first
    assert type(swapped.stacked) is jaxkern.nnx.RMSNorm
    assert [*map(type, swapped.layers.layers)] == [nnx.Linear, jaxkern.nnx.RMSNorm, Doubled]
    assert type(model.first) is nnx.LayerNorm
    assert swapped.first.scale is not model.first.scale
    assert type(jaxkern.nnx.swap_norms(model.first)) is jaxkern.nnx.LayerNorm


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Doubled(4, rngs=nnx.Rngs(0)), "Doubled, and left 1 .* custom={Doubled: "),
        (nnx.Sequential, "Sequential. To swap a class of the model's own"),
        (linen.LayerNorm, "LayerNorm. Pass .* its own library"),
        (lambda: Doubled, "the class Doubled. Pass the model itself"),
        (lambda: nnx.state(Doubled(4, rngs=nnx.Rngs(0))), "State. Pass the model itself"),
    ],
    ids=["subclass", "none", "linen", "class", "state"],
)
def test_swapping_warns_if_it_finds_no_norm(make, message):
    with pytest.warns(UserWarning, match=f"found no norm to swap in {message}") as caught:
        jaxkern.nnx.swap_norms(make())
    assert caught[0].filename == __file__


def test_swapping_twice_changes_nothing():
    once = jaxkern.nnx.swap_norms(Model(0))
    jk.assert_close(jaxkern.nnx.swap_norms(once), once)


def test_models_that_hold_keys_can_be_compared():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.RMSNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    swapped = jaxkern.nnx.swap_norms(make(0))
    jk.assert_close(nnx.state(swapped), nnx.state(make(0)))
    with pytest.raises(AssertionError, match=r"(?s)in 1 of 3 leaves.*'key'.*uint32\[2\]"):
        jk.assert_close(nnx.state(swapped), nnx.state(make(1)))
    jk.assert_close(swapped, make(0))


def test_a_swapped_model_trains_to_the_originals_loss(rng):
    x, target = normal(rng, (2, 32, 16))

    def training(model):
        optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
        graph, state = nnx.split((model, optimizer))

        def step(state):
            model, optimizer = nnx.merge(graph, state)
            loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(x) - target) ** 2))(model)
            optimizer.update(model, gradients)
            return nnx.state((model, optimizer)), loss

        return step, state

    assert_trains_alike(training, jaxkern.nnx.swap_norms(Model(0)), Model(0))


@pytest.mark.parametrize("swapped", ["saver", "loader"])
def test_a_checkpoint_loads_both_ways(rng, swapped):
    models = {"saver": Model(0), "loader": Model(1)}
    models[swapped] = jaxkern.nnx.swap_norms(models[swapped])
    saver, loader = models.values()
    checkpoint = serialization.to_bytes(nnx.to_pure_dict(nnx.state(saver)))
    state = nnx.state(loader)
    nnx.replace_by_pure_dict(state, serialization.from_bytes(nnx.to_pure_dict(state), checkpoint))
    nnx.update(loader, state)
    x = normal(rng, (4, 16))
    assert_alike(loader(x), saver(x))


class GemmaRMSNorm(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.linspace(-1, 1, 16))

    def __call__(self, x, factor=1):
        return factor * x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + self.scale)


class Outside(GemmaRMSNorm, pytree=False):
    pass


class PreNorm(nnx.Sequential):
    pass


def gemma(layer, x, factor=1):
    return jk.rms_norm(x, layer.scale[...], weight_offset=1, out_scale=factor)


def test_swapping_warns_by_class_of_the_norms_that_it_left():
    rngs = nnx.Rngs(0)
    norms = [GemmaRMSNorm(), PreNorm(GemmaRMSNorm()), Doubled(16, rngs=rngs)]
    model = nnx.Sequential(
        *norms, PreNorm(nnx.RMSNorm(16, rngs=rngs)), nnx.BatchNorm(16, rngs=rngs)
    )
    left = r"1 of 4 norms in Sequential, and left 2 of \S+GemmaRMSNorm, 1 of \S+Doubled\. To"
    with pytest.warns(UserWarning, match=left):
        jaxkern.nnx.swap_norms(model)


@pytest.mark.parametrize("cls", [GemmaRMSNorm, Outside])
def test_a_custom_class_is_swapped(rng, cls):
    layer, x = cls(), normal(rng, (4, 16))
    swapped, again = (jaxkern.nnx.swap_norms(layer, custom={cls: gemma}) for _ in range(2))
    assert isinstance(swapped, cls) and type(layer) is cls
    assert type(swapped) is type(again) is type(jaxkern.nnx.swap_norms(swapped))
    assert jax.tree_util.all_leaves([swapped]) == (cls is Outside)
    jk.assert_close(nnx.state(swapped), nnx.state(layer))
    merged = nnx.merge(*nnx.split(swapped))
    assert_alike(run("norm", lambda x: merged(x, factor=2), x), layer(x, 2))


@pytest.mark.parametrize(
    "custom, message",
    [
        ([GemmaRMSNorm], "custom must map classes to functions"),
        ({"GemmaRMSNorm": gemma}, "a key of custom must be a subclass of flax.nnx"),
        ({GemmaRMSNorm: "rms"}, r"custom\[GemmaRMSNorm\] must be a function"),
        ({GemmaRMSNorm: jaxkern.nnx.RMSNorm}, r"custom\[GemmaRMSNorm\] must be a function"),
    ],
)
def test_a_wrong_custom_is_refused(custom, message):
    with pytest.raises(TypeError, match=f"swap_norms: {message}"):
        jaxkern.nnx.swap_norms(GemmaRMSNorm(), custom=custom)
