"""Replies that a guide generates, under budgets and with markers as text or as tokens."""

import json
import re

import numpy as np
import pytest

import jaxkern as jk
from benchmarks.tool_data import STYLES, written
from support.guide import BYTES, STOP, advance, allowed, feed, reference_bitmask, unpack, vocabulary
from support.oracles.json_schema import Judge

MARKERS = {
    "hermes": "<think> </think> <tool_call> </tool_call>",
    "llama3": "<think> </think> <|python_tag|>",
    "mistral": "[THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS]",
    "qwen3_coder": "<think> </think> <tool_call> </tool_call>",
    "harmony": "<|channel|> <|message|> <|constrain|> <|start|> <|end|>",
    "gemma4": '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
}
ALL_MARKERS = sorted({name for names in MARKERS.values() for name in names.split()})
SCHEMAS = {
    "find": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "minLength": 1, "maxLength": 6},
            "limit": {"type": ["integer", "null"], "minimum": 1, "maximum": 50},
            "near": {"$ref": "#/$defs/place"},
        },
        "required": ["query"],
        "$defs": {"place": {"type": "array", "items": {"enum": ["é", 1.5]}, "maxItems": 2}},
    },
    "find_all": {"type": "object", "additionalProperties": {"type": ["string", "boolean"]}},
}
DEFINITIONS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]


def vocabulary_with_markers(special):
    """Each marker has a token, which is special or has the marker's text. Two more are stops."""
    tokens = vocabulary(300).tokens
    ids = {name: len(tokens) + i for i, name in enumerate([*ALL_MARKERS, "<|call|>", "<|return|>"])}
    tokens += tuple(None if special else name.encode() for name in ids)
    stops = [STOP, ids["<|call|>"], ids["<|return|>"]]
    return jk.Vocabulary(tokens, stop_tokens=stops, special_tokens=ids if special else None), ids


def generate(guide, vocab, slots, budgets, favoured, rng):
    """Random rows, which mostly take a favoured token where one is allowed."""
    state, rows = guide.start(slots, max_tokens=budgets), []
    for _ in range(budgets.max()):
        masks = allowed(guide, state)
        scores = rng.random(masks.shape)
        scores[:, favoured] += 0.01
        rows.append(np.argmax(masks * (1 + scores), axis=-1))
        state = advance(guide, state, rows[-1])
    assert (np.asarray(state.status) == jk.Status.FINISHED).all()
    return [vocab.decode(row, special=True) for row in np.transpose(rows)]


@pytest.mark.parametrize("special", [False, True], ids=["text", "special"])
@pytest.mark.parametrize("style", STYLES)
def test_every_generation_parses_to_valid_calls(style, special, rng):
    tools, (vocab, ids) = jk.Tools(DEFINITIONS, style=style), vocabulary_with_markers(special)
    options = [("auto", True), ("required", False), ("required", "open"), ("find", True)]
    grammars = [tools.grammar(choice, reasoning=reasoning) for choice, reasoning in options]
    guide = jk.Guide(vocab, [*grammars[:3], None]).replace(3, grammars[3])
    slots, budgets = np.arange(48) % 4, rng.integers(140, 220, 48)
    texts = generate(guide, vocab, slots, budgets, [*ids.values()], rng)
    judges, names = {name: Judge(schema) for name, schema in SCHEMAS.items()}, set()
    for slot, text in zip(slots, texts, strict=True):
        calls = tools.parse(text).calls
        assert grammars[slot].matches(text)
        assert calls or slot == 0
        assert all(judges[name](json.dumps(arguments)) for name, arguments in calls)
        names.update(call.name for call in calls)
    assert names == set(SCHEMAS)


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_in_special_tokens(style):
    tools, (vocab, ids) = jk.Tools(DEFINITIONS, style=style), vocabulary_with_markers(True)
    reply = jk.Reply("Hm.", "Hi.", [("find", {"query": "<|é|>", "limit": None})])
    pieces = re.split(f"({'|'.join(map(re.escape, ids))})", written(style, reply))
    row = [token for p in pieces for token in ([ids[p]] if p in ids else p.encode())] + [STOP]
    guide = jk.Guide(vocab, [tools.grammar(reasoning=True)])
    assert feed(guide, guide.start(0), row).status == jk.Status.FINISHED
    assert tools.parse(vocab.decode(row, special=True)) == reply


@pytest.mark.parametrize("style", ["gemma4", "qwen3_coder"])
@pytest.mark.parametrize("bound", [{"maxLength": 3}, {"pattern": r"^[\s\S]{2,3}$"}, {}])
def test_a_raw_strings_delimiter_may_start_in_the_token_that_fills_it(style, bound):
    schema = {"type": "object", "properties": {"s": {"type": "string", **bound}}}
    grammar = jk.Tools([{"name": "f", "parameters": schema}], style=style).grammar("f")
    pieces = [b"ab", b"abc", b"abcd", b"c<|", b"bc<", b"c\n</", b'<|"|>']
    guide = jk.Guide(jk.Vocabulary([*BYTES, None, *pieces], stop_tokens=STOP), [grammar])
    state = guide.start(0)
    for byte in written(style, jk.Reply("", "", [("f", {"s": "abc"})])).encode():
        walked = unpack(reference_bitmask(guide, state))  # The reference takes no shortcut.
        assert walked[byte] and (allowed(guide, state) == walked).all()
        state = advance(guide, state, byte)


@pytest.mark.parametrize("source", ["hermes", "llama3", "structural tag"])
def test_masks_equal_llguidances(source):
    llguidance = pytest.importorskip("llguidance")
    vocab = jk.Vocabulary([*vocabulary(2000).tokens, b"<tool_call>", b"ll>\n{"], stop_tokens=STOP)

    class Tokenizer:
        eos_token_id, bos_token_id, special_token_ids = STOP, None, [*range(STOP, STOP + 4)]
        tokens = tuple(
            b"<%d>" % t if STOP <= t < STOP + 4 else text for t, text in enumerate(vocab.tokens)
        )

        def __call__(self, text):
            return list(text if isinstance(text, bytes) else text.encode())

    trigger, begin, end = (
        "<tool_call>",
        '<tool_call>\n{"name": "%s", "arguments": ',
        "}\n</tool_call>",
    )
    if source == "llama3":
        trigger, begin, end = '{"name": "', '{"name": "%s", "parameters": ', "}"
    schemas = {"find": SCHEMAS["find"] | {"additionalProperties": False}, "now": {"const": {}}}
    compact = {"x-guidance": {"whitespace_flexible": False}}
    tags = [
        llguidance.StructTag(trigger=trigger, begin=begin % name, grammar=s | compact, end=end)
        for name, s in schemas.items()
    ]
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer(llguidance.TokenizerWrapper(Tokenizer())),
        llguidance.StructTag.to_grammar(tags, assume_special=False),
    )
    text = f'Zoë, <tool {begin % "find"}{{"query":"<é>abc","limit":42,"near":["é",1.5]}}{end}'
    if source == "structural tag":
        contents = {n: {"type": "json_schema", "json_schema": s} for n, s in schemas.items()}
        listed = [
            {"begin": begin % name, "content": content | {"max_whitespace_cnt": 0}, "end": end}
            for name, content in contents.items()
        ]
        tag = {"type": "triggered_tags", "triggers": [trigger], "tags": listed}
        grammar, text = jk.Grammar.from_structural_tag(tag), f"{text} and {text}."
    else:
        definitions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        grammar, text = (
            jk.Tools(definitions, style=source).grammar(whitespace=""),
            text.removesuffix(end),
        )

    guide = jk.Guide(vocab, [grammar])
    state, equal_steps = guide.start(0), 0
    # The engines take different escapes. A style also keeps its reasoning's markers out of text,
    # and allows no text after its last call.
    left_out = rb"\\|\x7f" + (b"" if source == "structural tag" else rb"|think>|}.")
    compared = np.array([not re.search(left_out, t or b"", re.DOTALL) for t in vocab.tokens])
    for token in text.encode():
        wanted = unpack(np.frombuffer(matcher.compute_bitmask(), np.int32))[: vocab.size] & compared
        ours = allowed(guide, state)[: vocab.size] & compared
        if matcher.compute_ff_bytes():  # Then llguidance offers only one token.
            assert not (wanted & ~ours).any()
        else:
            assert [vocab.tokens[token] for token in np.flatnonzero(ours != wanted)] == []
            equal_steps += 1
        assert matcher.consume_token(token)
        state = advance(guide, state, token)
    assert equal_steps > 25
