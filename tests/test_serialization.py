"""Pickles and exports work within one version, in any process, and another version refuses them."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import _serialization
from support.guide import STOP, allowed_ids, feed, vocabulary
from support.helpers import run

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y", "z", None]}, "b": {"type": ["string", "integer"]}},
    "required": ["b", "a"],
    "patternProperties": {"^c+$": {"format": "date"}, "^d": {"pattern": "[e-h]|\\d"}},
}
CLASSES = ["Vocabulary", "Grammar", "Guide", "GuideState", "Comparison"]
# Each is `pickle.dumps` of a small object of that class, with NumPy leaves, under jaxkern 0.2.0.
RELEASED_PICKLES = Path(__file__).parent / "support" / "pickles-0.2.0"


@pytest.fixture(scope="module")
def objects():
    grammar = jk.Grammar.from_json_schema(SCHEMA, extra_properties=True)
    guide = jk.Guide(vocabulary(size=400), [grammar])
    state = feed(guide, guide.start(0), b'{"a":"')
    values = [vocabulary(size=400), grammar, guide, state, jk.compare(np.ones(3), np.arange(3.0))]
    return dict(zip(CLASSES, values, strict=True))


def through_cloudpickle(value):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(value))


COPIERS = {
    "copy": lambda objects: {name: copy.copy(value) for name, value in objects.items()},
    "deepcopy": copy.deepcopy,
    "pickle": lambda objects: pickle.loads(pickle.dumps(objects)),
    "oldest pickle": lambda objects: pickle.loads(pickle.dumps(objects, 0)),
    "cloudpickle": through_cloudpickle,
}


@pytest.mark.parametrize("copier", COPIERS)
def test_copies_work_with_each_other_and_with_the_originals(objects, copier):
    copies = COPIERS[copier](objects)
    assert [type(value) for value in copies.values()] == [getattr(jk, name) for name in CLASSES]
    assert copies["Vocabulary"] == objects["Vocabulary"]
    assert copies["Comparison"].mismatches == 2
    assert (copies["Grammar"] | copies["Grammar"]).matches('{"a":null,"b":1}')
    rebuilt = jk.Guide(copies["Vocabulary"], [copies["Grammar"]])
    for guide in (objects["Guide"], copies["Guide"], rebuilt):
        assert allowed_ids(guide, copies["GuideState"]) == set(b"xyz")


@pytest.mark.parametrize("name", CLASSES)
def test_a_pickle_of_another_version_is_refused(objects, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_serialization, "__version__", "9.1.0")
        data = pickle.dumps(objects[name])
    # Its private classes need not exist in this version.
    data = data.replace(b"jaxkern.grammar.", b"jaxkern.unknown.")
    with pytest.raises(
        ValueError, match=f"{name} was written by jaxkern version 9.1.0, and version"
    ):
        pickle.loads(data)


@pytest.mark.parametrize("name", CLASSES)
def test_a_pickle_of_release_0_2_is_refused(name):
    with pytest.raises((ValueError, ImportError), match=r"written by jaxkern version 0\.2\.0"):
        pickle.loads((RELEASED_PICKLES / f"{name}.pickle").read_bytes())


def serialized(function, *args):
    pytest.importorskip("flatbuffers")
    check = jax.export.DisabledSafetyCheck.custom_call("jaxkern_guide_advance")
    return jax.export.export(jax.jit(function), disabled_checks=[check])(*args).serialize()


def take_x(guide, state):
    return guide, guide.advance(state, ord("x"))


def test_an_export_takes_and_returns_guides_and_states(objects):
    args = objects["Guide"], objects["GuideState"]
    loaded = jax.export.deserialize(serialized(take_x, *args))
    guide, state = run("guide_advance", loaded.call, *args)
    assert feed(guide, state, [*b'","b":1}', STOP]).status == jk.Status.FINISHED
    stored = loaded.out_tree.children()[0].node_data()[1].vocabulary
    assert stored is not objects["Vocabulary"]
    assert (stored, stored.tokens) == (objects["Vocabulary"], objects["Vocabulary"].tokens)
    guide = guide.replace(0, jk.Grammar.from_choices(["no"]))
    assert allowed_ids(guide, guide.start(0)) == {ord("n")}


@pytest.mark.parametrize("name", ["Guide", "GuideState"])
def test_an_export_of_another_version_is_refused(objects, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_serialization, "__version__", "9.1.0")
        data = serialized(lambda tree: tree, objects[name])
    with pytest.raises(ValueError, match=f"{name} in this export was written by jaxkern version 9"):
        jax.export.deserialize(data)


IN_ANOTHER_PROCESS = """
import pickle, sys
import jax, jaxkern as jk

export, schema, tokens, state = pickle.load(sys.stdin.buffer)
vocab = jk.Vocabulary(tokens, stop_tokens=256, size=400)
guide = jk.Guide(vocab, [jk.Grammar.from_json_schema(schema, extra_properties=True)])
pickle.dump(jax.export.deserialize(export).call(guide, state), sys.stdout.buffer)
"""


def test_another_process_runs_an_export_on_our_state_with_its_own_guide(objects):
    export = serialized(take_x, objects["Guide"], objects["GuideState"])
    message = export, SCHEMA, objects["Vocabulary"].tokens, objects["GuideState"]
    reply = subprocess.run(
        [sys.executable, "-c", IN_ANOTHER_PROCESS],
        input=pickle.dumps(message),
        stdout=subprocess.PIPE,
        env=os.environ
        | {"PYTHONHASHSEED": "1234"},  # A table must not depend on the order of sets.
        check=True,
        timeout=300,
    )
    guide, state = pickle.loads(reply.stdout)
    for either in (guide, objects["Guide"]):
        assert feed(either, state, [*b'","b":1}', STOP]).status == jk.Status.FINISHED
