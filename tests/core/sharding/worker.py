"""A training step and a constrained decode on every device there is. Prints its results as JSON.

Its arguments, if it has any, are a coordinator's address and this process's index among two.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxkern as jk
from support.meshes import collectives_in


def training_step(parameters, x):
    def loss(parameters):
        weight, bias, matrix = parameters
        y, total = jk.add_layer_norm(jnp.tanh(x @ matrix), x, weight, bias)
        return jnp.square(jk.rms_norm(y + total, weight) - x).mean()

    return jax.tree.map(lambda p, g: p - g, parameters, jax.grad(loss)(parameters))


def main():
    if len(sys.argv) > 1:
        jax.distributed.initialize(
            sys.argv[1],
            2,
            int(sys.argv[2]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=sys.argv[1],
        )
    # These start JAX's back end, which jaxkern must not.
    from support.cases import decode, make_guide
    from support.helpers import jit_calling, normal

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))

    def place(tree, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__),
            tree,
        )

    def run(kernels, function, shared, rows):
        args = *place(shared, P()), *place(rows, P("rows"))
        events.clear()
        compiled = jit_calling(kernels, function, *args)
        is_cached = "/jax/compilation_cache/cache_hits" in events
        replicated = jax.jit(lambda a: a, out_shardings=jax.NamedSharding(mesh, P()))
        return {
            "values": [
                np.asarray(a).tolist() for a in jax.tree.leaves(replicated(compiled(*args)))
            ],
            "collectives": sorted({c.kind for c in collectives_in(compiled)}),
            "cached": is_cached,
        }

    rng = np.random.default_rng(0)
    parameters = normal(rng, 16), normal(rng, 16), normal(rng, (16, 16))
    training = run("norm norm_backward", training_step, [parameters], [normal(rng, (8, 5, 16))])
    decoding = run(
        "guide_bitmask sample guide_advance",
        decode,
        [make_guide(), rng.integers(0, 2**32, (6, 2), "uint32")],
        [np.arange(8, dtype="int32") % 2, normal(rng, (8, 256))],
    )
    print(json.dumps({"devices": jax.device_count(), "training": training, "decoding": decoding}))


if __name__ == "__main__":
    main()
