"""Grammars whose keywords could also be names, as in a programming language."""

import itertools
import random
import warnings

import pytest

from jaxkern import Grammar
from jaxkern.grammar import _limits
from support.fuzz import gbnf_grammars
from support.fuzz.context_free import compiled_with_warnings, texts_to_judge
from support.oracles.gbnf import Oracle

BLOCKS = """
root  ::= "ab " (root " ")* "ba" | [ab]+ "="
"""
PROGRAM = r"""
root  ::= s (line s)*
line  ::= "do" s (line s)* "end" | "if" s value "then" s (line s)* "end" | name s "=" s value ";"
value ::= term (("/" | "and" | "or") s term)*
term  ::= (name | [0-9]+ | "(" s value ")") s | "not" s term
name  ::= [a-z] [a-z0-9]*
s     ::= (" " | "//" [^\n]* "\n" | "/*" [^*]* "*/")*
"""


@pytest.fixture(scope="module")
def program():
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(_limits, "MAX_STEPS", 300_000)
        grammar = Grammar.from_gbnf(PROGRAM)
    assert ["words are read whole" in str(warning.message) for warning in caught] == [True]
    return grammar


def test_a_keyword_that_may_start_a_name_opens_and_closes_exactly():
    grammar, oracle = Grammar.from_gbnf(BLOCKS), Oracle(BLOCKS)
    pieces = ["ab", "ba", " ", "=", "ab ", " ba"]
    texts = {"".join(text) for n in range(6) for text in itertools.product(pieces, repeat=n)}
    assert set(filter(grammar.matches, texts)) == set(filter(oracle.accepts, texts))
    deep = "ab " * 100 + "bab= aba=" + " ba" * 100
    assert grammar.matches(deep) and not grammar.matches(deep + " ba")


@pytest.mark.parametrize(
    "text",
    [
        "done = ending or android;",
        "if(a)then do endx=not(b/1);end end",
        "x = a / /* ( */ b // ) end\n;",
        "do " * 50 + "end " * 50,
    ],
)
def test_whole_words_keep_a_program_as_people_write_it(program, text):
    assert Oracle(PROGRAM).accepts(text) and program.matches(text)


@pytest.mark.parametrize("text", ["doend", "x = a//* */b;", "do = 1;"])
def test_whole_words_drop_what_a_lexer_would_read_otherwise(program, text):
    assert Oracle(PROGRAM).accepts(text) and not program.matches(text)


def test_whole_words_admit_no_invalid_text_and_finish_within_budgets(program):
    oracle = Oracle(PROGRAM)
    for seed in range(5):
        written, others = texts_to_judge(random.Random(seed), program, oracle)
        assert written and all(map(oracle.accepts, written | set(filter(program.matches, others))))


def test_a_program_combines_with_reasoning_and_with_itself(program, monkeypatch):
    programs = (program | "none").repeat(1, 2, separator="#")
    monkeypatch.setattr(_limits, "MAX_STEPS", 600_000)
    with pytest.warns(UserWarning, match="marker inside a string or a comment") as caught:
        reply = Grammar.text_until("</think>").optional() + programs
    assert caught[0].filename == __file__
    nested = "do " * 9 + "ending = (1);" + " end" * 9
    for thought in ["", "Hm, do (it</think>", "/* so</think>"]:
        assert reply.matches(f"{thought}{nested}#{nested}") and reply.matches(f"{thought}none")
        assert not reply.matches(f"{thought}{nested}#{nested} end")


@pytest.mark.parametrize("whole_words", [False, True])
def test_random_programs_agree_with_the_oracle(whole_words):
    outcomes = []
    for seed in range(12):
        rng = random.Random(seed)
        options = {"steps": 150_000, "max_depth": 2, "whole_words": whole_words}
        outcomes.append(gbnf_grammars.check(rng, gbnf_grammars.program(rng), None, **options))
    assert outcomes.count("refused") < 6


def test_a_closing_keyword_that_could_also_go_on_ends_its_frame():
    text = """
    root ::= (x s)+
    x    ::= "abb" s (x s)* "ab" | [a-z]+ s ","
    s    ::= " "*
    """
    options = {"steps": 150_000, "max_depth": 1, "whole_words": True}
    for seed in range(3):
        assert gbnf_grammars.check(random.Random(seed), text, None, **options) == "unrolled"
    assert compiled_with_warnings(Grammar.from_gbnf, text, **options)[0].matches("abb ab")
