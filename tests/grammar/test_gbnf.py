"""GBNF means what it does in llama.cpp."""

import itertools
import re

import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern import Grammar, GrammarError
from support.oracles.gbnf import Oracle
from support.time_limit import compiled


@pytest.mark.parametrize(
    ("body", "inside", "outside"),
    [
        (r'"\x41\u00e9\U0001F600\t\r\n\\\"\[\]"', ['Aé😀\t\r\n\\"[]'], ["A"]),
        ('"a.*" "#"', ["a.*#"], ["ab#", "a.*"]),
        ('"two\nlines"', ["two\nlines"], ["two"]),
        ("[a-cx-]", ["b", "x", "-"], ["d", "y"]),
        (r"[-a\-c\]^]", ["-", "a", "c", "]", "^"], ["b", "\\"]),
        (r"[^\n\x00-/]", ["a", "😀"], ["\n", " ", ""]),
        (r"[\uD000-\UFFFFFFFF]", ["\ud000", "\U0010ffff"], ["a"]),
        ("[z-ab]", ["b"], ["a", "m", "z"]),
        ('[] "a" [^]', ["a"], ["ab"]),
        (". .", ["\n😀"], ["a", "abc"]),
        ('"ab"{2}', ["abab"], ["ab", "abb"]),
        ('"a"{ 2 , } "b"{0,2} "c"{0}', ["aa", "aaabb"], ["a", "aabbb", "aac"]),
        ('"a"{2}{1,2}?', ["", "aa", "aaaa"], ["a", "aaa"]),
        ('| "a" | | "b" |', ["", "a", "b"], ["ab"]),
        ('("a" |) ()', ["", "a"], ["aa"]),
        ('# a comment\n "a" | # "b"\n\n "c" # "d"', ["a", "c"], ["b", "cd"]),
        ('( # (\n "a"\n | "b"\n *\n)', ["a", "", "bb"], ["aa"]),
        ('A-1 b_2\rA-1 ::= "a"\rb_2 ::= "b"', ["ab"], ["a"]),
        ('x\nx ::= "a"\nx ::= "b"', ["b"], ["a"]),
        ('"x" "1"+', ["x1", "x11"], ["x", "x1x1"]),
        ('x | y\nx ::= "ab"\ny ::= "abc"', ["ab", "abc"], ["a"]),
    ],
)
def test_syntax(body, inside, outside):
    text = f"root ::= {body}"
    for accepts in (Grammar.from_gbnf(text).matches, Oracle(text).accepts):
        assert list(filter(accepts, inside + outside)) == inside


@pytest.mark.parametrize(
    "text",
    [
        'root ::= root "+" "a" | "a"',
        'root ::= root "+" root | "(" root ")" | "a"',
        'root ::= x "a" | "+"\nx ::= root "(" root ")" | x',
        'root ::= root root | "(" root ")" | ""',
        'root ::= "a(" root ")" | "a((" x "))" | "+"\nx ::= "a" | "(" x ")"',
    ],
)
def test_recursion_is_exact(text):
    texts = ["".join(text) for n in range(7) for text in itertools.product("a+()", repeat=n)]
    expected = set(filter(Oracle(text).accepts, texts))
    assert expected and set(filter(Grammar.from_gbnf(text).matches, texts)) == expected


def test_unrolling_warns_at_the_call_and_drops_only_deep_texts():
    with pytest.warns(UserWarning, match="root.* 3") as caught:
        grammar = Grammar.from_gbnf('root ::= "a" root "a" | "b" root "b" | ""', max_depth=3)
    assert caught[0].filename == __file__
    assert grammar.matches("abba") and not grammar.matches("abab")
    assert not grammar.matches("ababab" + "bababa")


def test_another_start():
    text = 'root ::= word "!"\nword ::= [a-z]+'
    assert Grammar.from_gbnf(text, start="word").matches("hi")
    with pytest.raises(GrammarError, match=r"no rule 'main'.*\['root', 'word'\]"):
        Grammar.from_gbnf(text, start="main")


def test_a_byte_order_mark_and_crlf_change_nothing():
    text = '# A list\nroot ::= (\n  "a\nb" |\n  item\n)+\n\nitem ::= [0-9] # digit\n'
    saved = Grammar.from_gbnf("\ufeff" + text.replace("\n", "\r\n"))
    assert (saved._automaton.table == Grammar.from_gbnf(text)._automaton.table).all()
    with pytest.raises(GrammarError, match="line 1, column 10"):
        Grammar.from_gbnf("\ufeffroot ::= x\r\n")


@pytest.mark.parametrize(
    ("text", "line", "column", "message"),
    [
        ('root ::= "a"\nx ::= y', 2, 7, "'y' is not defined"),
        ('root ::= "a', 1, 10, '" is never closed'),
        ("root ::= [a-", 1, 10, "[ is never closed"),
        ('root ::= ("a"\nx ::= "b"', 1, 10, "( is never closed"),
        ('root ::= "a")', 1, 13, "closes nothing"),
        ("root ::= <think", 1, 10, "< is never closed"),
        ('root = "a"', 1, 6, "expected ::="),
        ('root ::= "a"\n  "b"', 2, 3, "expected a rule's name"),
        ('root ::= "a"\n  | "b"', 2, 3, "cannot start with |"),
        ('root ::= "a" |\nx ::= "b"', 2, 3, "its own line"),
        ("root ::= 'a'", 1, 10, "expected a name"),
        (r"root ::= [\d]", 1, 11, r"bad escape \d"),
        (r'root ::= "\x4"', 1, 11, r"bad escape \x"),
        (r'root ::= "a\ud800"', 1, 12, "U+D800 is not a character"),
        ('root ::= "a\ud800"', 1, 12, "U+D800 is not a character"),
        ('root ::= "a" | *', 1, 16, "nothing for * to repeat"),
        ('root ::= "a"{,2}', 1, 14, "expected a number"),
        ('root ::= "a"{3,2}', 1, 13, "above its maximum"),
        ('root ::= "a"{1', 1, 15, "expected }, found the end"),
        ("root ::= <[2147483648]>", 1, 10, "token ids"),
        ("root ::= <a> !<b> <b>", 1, 14, "only with * or +"),
        ("root ::= !<b>{0,3}", 1, 10, "only with * or +"),
    ],
)
def test_a_malformed_grammar_gets_its_line_and_column(text, line, column, message):
    with pytest.raises(GrammarError, match=f"line {line}, column {column}: .*{re.escape(message)}"):
        Grammar.from_gbnf(text)


def test_the_text_must_be_a_str():
    with pytest.raises(TypeError, match="from_gbnf: text must be a str, got bytes"):
        Grammar.from_gbnf(b'root ::= "a"')


@pytest.mark.parametrize(
    "body", ['"a"{1000000000}', "([ab]{1,900} [a-c]){900}", '.* "a" .{40}', "<[0-2000000000]>"]
)
def test_a_grammar_that_is_too_large_names_the_rule(body):
    _, refusal = compiled(Grammar.from_gbnf, f'root ::= "<" large ">"\nlarge ::= {body}')
    assert re.search("rule 'large'.*limit", refusal)


def test_generated_grammars_may_nest_deeply():
    grammar = Grammar.from_gbnf("root ::= " + '("a" ' * 1000 + ")?" * 1000)
    assert grammar.matches("a" * 1000) and not grammar.matches("a" * 1001)


def _finishes(text, tokens):
    pieces = [bytes([byte]) for byte in range(256)] + [None] * 4
    guide = jk.Guide(jk.Vocabulary(pieces, stop_tokens=[259]), [Grammar.from_gbnf(text)])
    state = guide.start(0)
    for token in [*tokens, 259]:
        state = guide.advance(state, jnp.int32(token))
    return state.status == jk.Status.FINISHED


def test_tokens_by_id():
    text = 'root ::= <[256]> !<[257]>* <[257-258]> "!"'
    assert _finishes(text, [256, *b"hm", 257, *b"!"]) and _finishes(text, [256, 258, *b"!"])
    assert not _finishes(text, [256, 257, 257, *b"!"]) and not _finishes(text, [*b"hm!"])


@pytest.mark.parametrize("repeat", "*+")
def test_tokens_by_name_match_their_text(repeat):
    grammar = Grammar.from_gbnf(f'root ::= <think> (!</think>){repeat} </think> "!"')
    assert grammar.matches("<think>a < b</think>!")
    assert grammar.matches("<think></think>!") == (repeat == "*")
    assert not grammar.matches("<think>a</think>b</think>!")


def test_levels_of_precedence_do_not_multiply_the_states():
    levels = [f'e{n} ::= e{n} "{chr(65 + n)}" e{n + 1} | e{n + 1}' for n in range(25)]
    grammar = Grammar.from_gbnf("\n".join(["root ::= e0", *levels, 'e25 ::= "1" | "(" e0 ")"']))
    assert grammar._automaton.table.nbytes < 10_000
    assert grammar.matches("1A(1Y1)B1") and not grammar.matches("1A(1Y)")


def test_a_bracket_of_several_bytes_that_a_class_also_reads():
    text = """
    root ::= "(" root ")" x | (x y)+
    x    ::= ("(" y "]")* y+ | "["
    y    ::= "é"+ [^()]{0,2}
    """
    grammar, oracle = Grammar.from_gbnf(text), Oracle(text)
    texts = {"".join(text) for n in range(6) for text in itertools.product("()[]é", repeat=n)}
    assert set(filter(grammar.matches, texts)) == set(filter(oracle.accepts, texts))
