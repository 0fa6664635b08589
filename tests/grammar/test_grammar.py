"""Grammars from tables, choices and markers, and their combinations."""

import gc
import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import jaxkern.grammar
from jaxkern import Grammar, GrammarError


def texts_over(letters, longest):
    for length in range(longest + 1):
        yield from map("".join, itertools.product(letters, repeat=length))


@pytest.mark.parametrize("seed", range(8))
def test_from_dfa_accepts_what_the_table_does(seed):
    rng = np.random.default_rng(seed)
    transitions = np.full((6, 256), -1)
    transitions[:, [0, 97, 255]] = rng.integers(-1, 6, (6, 3))
    accepting = np.arange(6) % 3 == 0
    grammar = Grammar.from_dfa(transitions, accepting, start=3)
    for text in texts_over("\0a\xffb", 5):
        state = 3
        for character in text:
            state = transitions[state, ord(character)] if state >= 0 else -1
        assert grammar.matches(text.encode("latin-1")) == (state >= 0 and accepting[state])


def test_choices_are_text():
    choices = ["yes", "yes please", "a.*", "(", "", "é", "😀", '"\\', "\0"]
    grammar = Grammar.from_choices(iter(choices))
    assert all(grammar.matches(text) and grammar.matches(text.encode()) for text in choices)
    assert not any(map(grammar.matches, ["yes ", "ab", "e", "😁", b"\xc3", "\ud83d"]))


@pytest.mark.parametrize("marker", ["b", "aab", "abab", "éaé", ".*"])
def test_text_until_ends_at_the_first_marker(marker):
    grammar = Grammar.text_until(marker)
    for text in texts_over(sorted({*marker, "語"}), 6):
        assert grammar.matches(text) == (0 <= text.find(marker) == len(text) - len(marker))


def test_sequence_and_alternative_are_exact():
    first, second = ["", "a", "aé", "éé"], ["é", "éa", "a"]
    a, b = Grammar.from_choices(first), Grammar.from_choices(second)
    joined = {x + y for x in first for y in second}
    for grammar, wanted in [
        (a + b, joined),
        (a | b, {*first, *second}),
        (a + b | a, {*joined, *first}),
    ]:
        assert set(filter(grammar.matches, texts_over("aé", 5))) == wanted


def test_bytes_combine_with_characters():
    transitions = np.full((2, 256), -1)
    transitions[0, 0xC3] = 1
    grammar = Grammar.from_dfa(transitions, [False, True]) | Grammar.from_choices(["é"])
    assert [grammar.matches(text) for text in (b"\xc3", "é", "è")] == [True, True, False]


DEAD = np.full((2, 256), -1)


def test_numpy_integers_are_whole_numbers():
    assert Grammar.from_dfa(DEAD, [False, True], np.uint8(1)).matches("")
    for build in (Grammar.token, Grammar.text_until):
        assert build(np.int64(300))._automaton.nfa.special_tokens == [300]


def test_the_garbage_collector_stays_on_while_compiling():
    seen = []

    class Model:
        @staticmethod
        def model_json_schema():
            seen.append(gc.isenabled())
            return {}

    Grammar.from_json_schema(Model)
    assert seen == [True]


def test_the_compiler_imports_no_jax():
    paths = list(Path(jaxkern.grammar.__file__).parent.rglob("*.py"))
    source = "\n".join(path.read_text("utf-8") for path in paths)
    imported = set(re.findall(r"^\s*(?:from|import) (jax[\w.]*)", source, re.MULTILINE))
    outside = {name for name in imported if not name.startswith("jaxkern.grammar")}
    assert outside == {"jaxkern._serialization"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Grammar(), TypeError, "class method"),
        (lambda: Grammar({"type": "string"}), TypeError, "class method"),
        (lambda: Grammar.from_choices("yes"), TypeError, "list of str"),
        (lambda: Grammar.from_choices(["a", 1]), TypeError, "choice 1"),
        (lambda: Grammar.from_choices(b"yes"), TypeError, "list of str"),
        (lambda: Grammar.from_choices([b"yes"]), TypeError, "choice 0 must be a str, got bytes"),
        (lambda: Grammar.from_regex(b"a"), TypeError, "pattern must be a str, got bytes"),
        (lambda: Grammar.text_until(b"a"), TypeError, "marker must be a str or an int, got bytes"),
        (lambda: Grammar.token(np.arange(2)), TypeError, "token_id must be an int"),
        (lambda: Grammar.from_dfa(DEAD, [True, True], 0.0), TypeError, "start must be an int"),
        (lambda: Grammar.from_dfa([[0], []], [True]), GrammarError, "transitions is not an array"),
        (lambda: Grammar.from_choices([]), GrammarError, "empty"),
        (lambda: Grammar.from_choices(["a\ud800"]), GrammarError, "surrogate at position 1"),
        (lambda: Grammar.from_choices(["a" * 10**6]), GrammarError, "limit"),
        (lambda: Grammar.from_dfa(DEAD[:, :9], [True, True]), GrammarError, r"int\[S, 256\]"),
        (lambda: Grammar.from_dfa(DEAD, [True]), GrammarError, r"bool\[2\]"),
        (lambda: Grammar.from_dfa(DEAD, [True, True], 2), GrammarError, "start"),
        (lambda: Grammar.from_dfa(DEAD + 3, [True, True]), GrammarError, r"\[0, 0\] is 2"),
        (lambda: Grammar.from_dfa(DEAD, [False, True]), GrammarError, "matches no text"),
        (lambda: Grammar.token(-1), GrammarError, "token id"),
        (lambda: Grammar.token("</s>"), TypeError, "must be an int"),
        (lambda: Grammar.text_until(""), GrammarError, "empty"),
        (lambda: Grammar.token(1) + b"a", TypeError, "unsupported operand"),
        (lambda: Grammar.token(1).matches(1), TypeError, "str or bytes"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
