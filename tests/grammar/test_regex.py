"""Regexes mean what they do in `re`, and a schema's `pattern` what it does in ECMA-262."""

import itertools
import json
import re

import pytest

from jaxkern import Grammar, GrammarError


def accepted(pattern, texts):
    try:
        return set(filter(Grammar.from_regex(pattern).matches, texts))
    except GrammarError as error:
        assert "matches no text" in str(error)
        return set()


EDGES = [0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF]
CHARACTERS = [chr(c) for c in (*range(0x600), *range(0x600, 0xD800, 7), *EDGES, 0x212A, 0x1D7CE)]


@pytest.mark.parametrize(
    "pattern",
    [r"\w", r"\d", r"\s", r"[^\w]", ".", "(?i)[a-z]", "(?i)[^k]", "(?i)[ßµσǅ]", "(?ai)[k-é]"],
)
def test_classes_over_unicode(pattern):
    assert accepted(pattern, CHARACTERS) == set(filter(re.compile(pattern).fullmatch, CHARACTERS))


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        (r"\p{L}", "aé語", "1_😀"),
        (r"\p{Lu}", "AÉ", "aé"),
        (r"\p{Han}", "語𠀀", "aひ、"),
        (r"\p{Script=Greek}", "αΩ", "aя"),
        (r"\p{scx=Hira}", "ひ、", "a語"),
        (r"\P{Emoji_Presentation}", "a©1", "😀⌚"),
        (r"[\p{Extended_Pictographic}\p{Cyrillic}]", "😀©я", "a1"),
        (r"\P{Nd}", "a½", "1٣"),
        (r"[\p{gc=Currency_Symbol}\pN]", "$€½", "a"),
    ],
)
def test_general_categories(pattern, inside, outside):
    assert accepted(pattern, inside + outside) == set(inside)


def test_verbose_patterns_and_names():
    pattern = r"""(?x) (?P<word> a \  b+ )  # a comment, with ( in it
                  \N{SNOWMAN} [ #]"""
    assert accepted(pattern, ["a bb☃ ", "a b☃#", "ab☃ "]) == {"a bb☃ ", "a b☃#"}


@pytest.mark.parametrize("pattern", [r"(?#\)b)a", "(?x)a#\\\nb"])
def test_an_escaped_character_does_not_end_a_comment(pattern):
    assert accepted(pattern, ["a", "ab", "b)a"]) == {"a"}


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?=.*a)(?=.*1)(?!.* ).{3,}",
        r"((?!ab).)*",
        r".*(?<!ab)(?<=[b1])",
        r"(?=a(?!b(?=1)))\w+",
        r".*(?<=(?<!a)b(?=1)).+",
        r"(\b\w+(?<!a)\b ?)+",
        r"(?=a)*b?(?!$).",
    ],
)
def test_look_around(pattern):
    texts = ["".join(text) for n in range(6) for text in itertools.product("ab1 ", repeat=n)]
    expected = set(filter(re.compile(pattern).fullmatch, texts))
    assert expected and accepted(pattern, texts) == expected


def test_a_longer_alternative_is_not_lost():
    assert Grammar.from_regex("yes|yes please").matches("yes please")


@pytest.mark.parametrize(
    "text", [b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80", b"\xc3"]
)
def test_only_well_formed_utf8_matches(text):
    assert not Grammar.from_regex("(?s).*").matches(text)


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("b+", ["abc", "b", "\nb\n"], ["", "ac"]),
        ("^a|b$", ["ax", "xb"], ["xa", "bx", "b\n"]),
        (r"^\d\w$", ["1_"], ["٣a", "1é"]),
        (r"^\s$", [" ", "\ufeff", "\u2028"], ["\x1c", "\x85"]),
        ("^.$", ["a", "😀", '"'], ["\n", "\r", "\u2028"]),
        (r"^[^][\w-.]\cJ\u{1F600}\uD83D\uDE00\/$", ["\n-\n😀😀/"], ["a,\n😀😀/"]),
        (r"\bis\b", ["it is.", "éisé"], ["this"]),
        ("^(?i:i)$", ["i", "I"], ["\u0130", "\u0131"]),
        ("^(?i-:a)b$", ["ab", "Ab"], ["aB"]),
        (r"^(?i:\W)$", ["-", "\u0131"], ["k", "\u017f", "\u212a"]),
        (r"^(?i:[^\P{Lu}])$", ["\u2102"], ["a", "A"]),
        (r"^(?i:[^\W\d])$", ["k", "S", "\u017f"], ["1", "-"]),
        (r"(?a)^\s$", [" "], ["\xa0"]),
        (r"(?u)^\W$", ["-"], ["é"]),
        ("^(?!x-)", ["", "ax-", "x"], ["x-", "x-a"]),
        (r"(?<=\$\d+)\.(?=\d)", ["$12.5", "a$1.00b"], ["12.5", "$1.", "$.5"]),
        ("(?<$>a)|(?<$>b)", ["a", "b"], ["c"]),
    ],
)
def test_a_schema_pattern_has_ecma_meaning(pattern, inside, outside):
    grammar = Grammar.from_json_schema({"type": "string", "pattern": pattern})
    assert [text for text in inside + outside if grammar.matches(json.dumps(text))] == inside


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", "back-reference.*position 3"),
        ("(?P<x>a)(?P=x)", "back-reference.*position 8"),
        ("ab(?<!b+)", "fixed width.*position 2"),
        ("a(?=b)", "matches no text"),
        ("(?>a)", "atomic.*position 0"),
        ("a*+", "possessive.*position 1"),
        (r"x\p{Klingon}", "general category.*position 1"),
        ("a[b", "unterminated.*position 1"),
        ("(?P<x>a)(?P<x>b)", "redefinition.*position 8"),
        ("a(?i)", "global flags.*position 1"),
        ("(?a)(?u)", "contradict.*position 4"),
        ("a(?i-i:b)", "contradict.*position 1"),
        ("a(?i-:b)", "unknown extension.*position 1"),
        (r"[^\s\S]", "matches no text"),
    ],
)
def test_refusals_name_the_place(pattern, message):
    with pytest.raises(GrammarError, match=message):
        Grammar.from_regex(pattern)


OTHER_DIALECTS = [
    ("^[[:alpha:]]+$", "POSIX class.*position 2"),
    ("[^[:space:]]", "POSIX class.*position 2"),
    ("[_[:^digit:]-]", "POSIX class.*position 2"),
    ("[[:digit:]+]", "POSIX class.*position 1"),
    ("[[:<:]]a", "POSIX class.*position 1"),
    ("[[.hyphen.]]", "POSIX class.*position 1"),
    ("[[=e=]]", "POSIX class.*position 1"),
    ("[a-z-[aeiou]]", "nested set.*position 5"),
    ("[a-d[m-p]]+", "nested set.*position 4"),
    ("[[a-c]x[d-f]y]", "nested set.*position 1"),
    (r"\[a\][a[b]]", "nested set.*position 7"),
    (r"\[[a[b]]\]", "nested set.*position 4"),
    ("[a-z&&[^aeiou]]", "operator &&.*position 4"),
    (r"[\w&&\D]", "operator &&.*position 3"),
    (r"[\w--\d]", "operator --.*position 3"),
    ("[a-z--aeiou]", "operator --.*position 4"),
    ("[a-g~~b-h]", "operator ~~.*position 4"),
]


@pytest.mark.parametrize(("pattern", "message"), [*OTHER_DIALECTS, ("[a||b]", r"operator \|\|")])
def test_another_dialects_syntax_is_refused(pattern, message):
    with pytest.raises(GrammarError, match=message):
        Grammar.from_regex(pattern)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        *OTHER_DIALECTS,
        ("^[]a]$", "first member.*position 2"),
        ("^[^]a]$", "first member.*position 3"),
        ("a{1, 3}", "brace.*position 1"),
        (r"\b{start}a", "brace.*position 2"),
    ],
)
def test_a_schema_refuses_another_dialects_syntax(pattern, message):
    with pytest.raises(GrammarError, match=f"#/pattern cannot be enforced.*{message}"):
        Grammar.from_json_schema({"pattern": pattern})
    with pytest.raises(GrammarError, match=f"#/patternProperties/.*{message}"):
        Grammar.from_json_schema({"patternProperties": {pattern: False}})


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
@pytest.mark.parametrize(
    "pattern",
    [r"[[\]]", "[[]a]", r"\[[^[\]]*]", "[[a]+]", "[a[]", "[:a:]", "[+--]", "[a&&]", r"[\[:a:]]"],
)
def test_brackets_and_marks_are_otherwise_characters(pattern):
    texts = ["".join(text) for n in range(4) for text in itertools.product("[]a:,&", repeat=n)]
    expected = set(filter(re.compile(pattern).fullmatch, texts))
    assert expected and accepted(pattern, texts) == expected
    in_schema = Grammar.from_json_schema({"pattern": f"^{pattern}$"})
    assert {text for text in texts if in_schema.matches(json.dumps(text))} == expected
