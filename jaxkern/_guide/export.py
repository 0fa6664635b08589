"""Lets `jax.export` serialize a function whose arguments or results hold a guide or a state.

An export stores each pytree node's static data. A guide's is its whole vocabulary, since a guide
that an export returns must be able to `replace` a grammar. A state has none but the version.
"""

import json
import zlib

import jax

from jaxkern._guide.guide import Guide, StaticData
from jaxkern._guide.state import GuideState
from jaxkern._guide.vocabulary import Vocabulary
from jaxkern._serialization import add_version, strip_version


def register() -> None:
    jax.export.register_pytree_node_serialization(
        Guide,
        serialized_name="jaxkern.Guide",
        serialize_auxdata=_write_static_data,
        deserialize_auxdata=_read_static_data,
    )
    jax.export.register_pytree_node_serialization(
        GuideState,
        serialized_name="jaxkern.GuideState",
        serialize_auxdata=lambda _: add_version(b""),
        deserialize_auxdata=lambda stored: strip_version("GuideState", stored),
        from_children=lambda _, children: GuideState(*children),
    )


def _write_static_data(static: StaticData) -> bytes:
    vocabulary = static.vocabulary
    # Latin-1 maps bytes to characters one to one, so JSON can hold any token.
    tokens = [None if text is None else text.decode("latin-1") for text in vocabulary.tokens]
    fields = [tokens, vocabulary.stop_tokens, vocabulary.size, dict(vocabulary.special_tokens)]
    return add_version(zlib.compress(json.dumps([*fields, static.leading_space]).encode()))


def _read_static_data(stored: bytes) -> StaticData:
    fields = json.loads(zlib.decompress(strip_version("Guide", stored)))
    tokens, stop_tokens, size, names, leading_space = fields
    texts = [None if text is None else text.encode("latin-1") for text in tokens]
    vocabulary = Vocabulary(texts, stop_tokens=stop_tokens, size=size, special_tokens=names)
    return StaticData(vocabulary, leading_space)
