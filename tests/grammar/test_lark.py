"""A Lark grammar means what Lark's Earley parser accepts with the `dynamic_complete` lexer."""

import itertools
import re
import sys

import pytest

from jaxkern import Grammar, GrammarError
from support.time_limit import compiled

pytest.importorskip("lark")

from support.oracles.lark import Oracle

CASES = {
    "ordered alternatives": ("start: /a|ab|ba|b/+", "ab"),
    "a terminal's longest alternative is first": ('start: T ","\nT: "a" | "ab"', "ab,"),
    "patterns are joined as text": ('start: T\nT: /a|b/ "b"+', "ab"),
    "a prefix of a match": ('start: /a+/ "ab"', "ab"),
    "a lazy repeat": ("start: /a.*?b/+", "ab,"),
    "an empty iteration ends a loop": ("start: /b(|a)*/ /(a*?)*b(a|)+,?/", "ab,"),
    "flags": ('start: "a"i /b./s /A b/xi?', "aAb\n"),
    "ranges and counts": ('start: "a".."b"~2..3 T~0..1\nT: ","~2', "abc,"),
    "escaped strings": ("start: ESCAPED_STRING+\n%import common.ESCAPED_STRING", '"\\a'),
    "ignored text takes all it can": ('start: "a" "\\n" "b"?\n%ignore /[ \\n]+/', "ab \n"),
    "a comment runs to its line's end": ('start: "a"+\n%ignore /#.*/\n%ignore "\\n"', "a#\n"),
    "a lazy comment": ('start: "a"+\n%ignore /#.*?#/', "a#b"),
    "a greedy comment": ('start: ("a" | "#")+ "\\n"?\n%ignore /#.*#/', "a#\n"),
    "an ignored terminal in a rule": ('start: "a" WS "b"\nWS: " "+\n%ignore WS', "ab "),
    "only ignored text": ('start: "a"*\n%ignore " "', "a "),
    "word boundaries": ('start: (/\\ba\\b/ /[ab]+/)+\n%ignore " "', "ab "),
    "look-ahead past the end": ('start: (/a+(?!b)/ | "b" ",")*', "ab,"),
    "look-behind past the start": ('start: x\nx: "(" x ")" x? | /(?<!\\)\\()a/', "a()"),
    "anchors": ('start: (/^a/m | /b$/ | "\\n")+', "ab\n"),
    "templates": ('start: two{many, "a"}\ntwo{t, x}: t{x} "," t{"b"}\nmany{x}: x+', "ab,"),
    "extend and override": ('start: A\nA: "a"\n%extend start: start ","\n%override A: "b"', "ab,"),
    "imports": ('start: N "a" WORD\n%import common.INT -> N\n%import common (WORD)', "1ab"),
    "tree shaping": ('?start: _x -> y\n  | z\n_x.2: ["a"] "b"\n!z: A*\nA.-1: ","', "ab,"),
    "left recursion": ('start: start "+" start | "(" start ")" | "a"\n%ignore " "', "a+() "),
    "brackets in terminals": ('start: F start ")" | "a"\nF: "a("i | "("', "aA()"),
}


@pytest.mark.parametrize(("text", "letters"), CASES.values(), ids=CASES)
def test_every_short_text_is_judged_as_lark_judges_it(text, letters):
    longest = {2: 8, 3: 6, 4: 5, 5: 4}[len(letters)]
    texts = ["".join(t) for n in range(longest + 1) for t in itertools.product(letters, repeat=n)]
    expected = set(filter(Oracle(text).accepts, texts))
    assert expected and set(filter(Grammar.from_lark(text).matches, texts)) == expected


def test_literals_stay_text():
    grammar = Grammar.from_lark(r'start: "a.*" "[\\"i')
    assert grammar.matches("a.*[\\") and not grammar.matches("ab[\\")


def test_many_optional_parts_do_not_multiply():
    grammar = Grammar.from_lark("start: " + " ".join(f'["{i},"]' for i in range(40)))
    assert grammar.matches("3,17,39,") and not grammar.matches("17,3,")


def test_another_start():
    text = 'start: word "!"\nword: /[a-z]+/'
    assert Grammar.from_lark(text, start="word").matches("hi")
    with pytest.raises(GrammarError, match=r"no rule 'main'.*\['start', 'word'\]"):
        Grammar.from_lark(text, start="main")


def test_a_byte_order_mark_and_crlf_change_nothing():
    text = '// A list\nstart: "a" \\\n  B\n  | /b\n  c/x\n\nB: "b" // last\n'
    saved = Grammar.from_lark("\ufeff" + text.replace("\n", "\r\n"))
    assert (saved._automaton.table == Grammar.from_lark(text)._automaton.table).all()


@pytest.mark.parametrize(
    ("text", "line", "column", "message"),
    [
        ('start: "a"\nx: y', 2, 4, "'y' used but not defined"),
        ('start: A\nA: "a" B', 2, 8, "not defined: B"),
        ('start: "a"\nstart: "b"', 2, 1, "more than once"),
        ('start: "a"\n%ignore WS', 2, 9, "not defined"),
        ('start: ("a"\nx: "b"', 1, 12, "unexpected end of the line"),
        ('start: "a")', 1, 11, "unexpected ')'"),
        ("start: 'a'", 1, 8, 'unexpected "\'"'),
        ('start: "' + "\\\\" * 100, 1, 8, '" is never closed'),
        ('start: "a" ""', 1, 12, "Empty terminals"),
        ('start: "a" /b(/', 1, 12, "missing )"),
        ('start: A\nA: "a" | /(b/', 2, 1, "terminal 'A'"),
        ('start: "ab".."c"', 1, 8, "single characters"),
        ('start: "a"~3..2', 1, 11, "bad repeat count"),
        ("start: A\nA: /a*/", 2, 1, "may be empty"),
        ('start: A\nA: "a" A?', 2, 1, "'A' is recursive"),
        ("start: t\nt{x}: x", 1, 1, "'t' does not take 0 arguments"),
        (r"start: /(a)\1/", 1, 8, "back-reference is not supported"),
        ("start: _INDENT\n%declare _INDENT", 1, 8, "'_INDENT' is only named by %declare"),
        ("start: A\n%import .tokens.A", 2, 10, "%import of 'tokens' is not supported"),
        ("start: A\n%import common.NOPE -> A", 1, 8, "'A' used but not defined"),
    ],
)
def test_a_malformed_grammar_gets_its_line_and_column(text, line, column, message):
    with pytest.raises(GrammarError, match=f"line {line}, column {column}: .*{re.escape(message)}"):
        Grammar.from_lark(text)


DOUBLING = "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(40)) + 'T40: "a"'


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('start: "<" large ">"\nlarge: "a"~1000000000', "rule 'large'"),
        ("start: LARGE\nLARGE: /(?:a{1000}){1000}/", "terminal 'LARGE'"),
        (f"start: T0\n{DOUBLING}", r"terminal 'T\d+'"),
        ('start: grow{"a"}\ngrow{x}: x | grow{grow{x}}', "rule 'grow'"),
        ("start: large\nlarge: " + '"a" ' * 1_000_000, "rule 'large'"),
        ("start: large\nlarge: " + '("a" ' * 2000 + ")" * 2000, "rule 'large'"),
    ],
    ids=["count", "regex", "terminals", "templates", "long", "deep"],
)
def test_a_grammar_that_is_too_large_names_the_rule(text, place):
    assert re.search(f"{place}.*limit", compiled(Grammar.from_lark, text)[1])


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lark", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape("pip install 'jaxkern[lark]'")):
        Grammar.from_lark('start: "a"')
