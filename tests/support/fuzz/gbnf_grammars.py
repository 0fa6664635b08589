"""Random GBNF grammars, judged by an Earley recogniser."""

import re

from jaxkern import Grammar

from ..oracles.gbnf import Oracle
from . import context_free

LEAVES = [
    *['"a"', '"a"', '"b"', '"ab"', '","', '" "', '""', '"é"', r'"\x61\u00e9"', r'"\n\"\\"'],
    *["[ab]", "[a-b ]", "[^a]", "[^()]", r"[\]\[]", "[a-]", r"[b-\U0001F600]", "[(a]", "."],
    *['"("', '")"', '"["', '"]"', '"()"'],
]
BRACKETS = [
    *[('"("', '")"')] * 4,
    *[('"["', '"]"'), ('"a("', '")b"'), ('"(("', '"))"'), ('"(["', '"]" ")"')],
    *[('"a"', '"b"'), ('"a"', '"a"'), ('"("', '"]"'), ('"é"', '"è"'), ("[([]", '")"')],
]
REPEATS = ["*", "*", "+", "?", "?", "{2}", "{0,2}", "{ 1, }", "{1,3}", "{0}", "+?"]
# Ways to go on with a compiled grammar, each by the rule that means the same.
COMBINATIONS = {
    'root ("," root)*': lambda grammar: grammar.repeat(1, separator=Grammar.marker(",")),
    'root | "(a" | "ab["': lambda grammar: grammar | "(a" | "ab[",
    '([^,]* ",")? root': lambda grammar: Grammar.text_until(",").optional() + grammar,
    "root [^,]*": lambda grammar: grammar + Grammar.any_text(excluding=[","]),
}
PIECES = [*'"[]()|*{},\\#^-\n\r a1', "::=", "root", r"\x4", "{2,1}", "{,2}"]


def _body(rng, names, depth):
    def item():
        kind = rng.random()
        if kind < 0.25:
            text = rng.choice(names)
        elif kind < 0.45 and depth:
            opening, closing = rng.choice(BRACKETS)
            inner = rng.choice([rng.choice(names), f"({_body(rng, names, depth - 1)})"])
            text = f"{opening} {inner} {closing}"
            return rng.choice([text, text, f"({text})*"])
        elif kind < 0.55 and depth:
            text = rng.choice(["({})", "( # (\n{}\n)"]).format(_body(rng, names, depth - 1))
        else:
            text = rng.choice(LEAVES)
        return text + rng.choice(REPEATS) * (rng.random() < 0.25)

    options = [
        " ".join(item() for _ in range(rng.choice([1, 1, 2, 2, 3])))
        for _ in range(rng.choice([1, 2, 2, 3]))
    ]
    return "| " * (rng.random() < 0.1) + rng.choice([" | ", " |\n  "]).join(options)


def program(rng):
    """Statements between keywords that are also names, with spaces that may be optional."""
    keyword = lambda: rng.choice(['"ab"', '"ba"', '"aa"', '"abb"', '[aA] "b"'])  # noqa: E731
    statements = [
        lambda: f"{keyword()} s (x s)* {keyword()}",
        lambda: f"{keyword()} s x (s {keyword()} s x)?",
        lambda: f"{keyword()} s name s x s {keyword()} s name",
        lambda: '"(" s (x s)* ")"',
        lambda: 'name s "(" x ")"',
        lambda: 'name s "," s x',
        lambda: '"[" x ","?',
        lambda: r'"[" [^\]]* "]"',
        lambda: 'name s "[" x "]"',
    ]
    chosen = [make() for make in rng.choices(statements, k=rng.randint(1, 3))]
    name = rng.choice(["[a-z]+", "[ab] [abé]*", '"a" [a-z]*', '("a" | "b" | "c")+', "[a-z] [a-z]+"])
    space = rng.choice(['" "*', '" "*', '" "?', '" "', '(" " | ",," [^)]* ")")*'])
    last = rng.choice(["name", 'name s ","'])
    return f"root ::= (x s)+\nx ::= {' | '.join(chosen)} | {last}\nname ::= {name}\ns ::= {space}"


def _large(rng, text):
    size = rng.choice([20, 90, 1000, 30_000])
    chain = lambda body: "".join(  # noqa: E731
        f"c{i} ::= {body.replace('@', f'c{i + 1}')}\n" for i in range(size)
    )
    makers = [
        lambda: f"c0 ::= inner{{{size}}}\n",
        lambda: f"c0 ::= (inner{{0,{size}}}){{{size},}}\n",
        lambda: f"c0 ::= .* inner .{{{size}}}\n",
        lambda: "c0 ::= " + "(inner " * size + ")?" * size + "\n",
        lambda: "c0 ::= " + " | ".join(f'"{i}" inner' for i in range(size)) + "\n",
        lambda: chain(rng.choice(["@ @", '"a" @ | inner', '"(" @ ")" | c0 "+" @', "@ | c0 @"])),
    ]
    rules = f"root ::= c0\nc{size} ::= inner\n{text.replace('root', 'inner')}\n"
    return rules + rng.choice(makers)()


def draw(rng, large):
    names = ["root", "x", "y-1", "z"][: rng.randint(1, 4)]
    text = "\n".join(f"{name} ::= {_body(rng, names, rng.randint(0, 2))}" for name in names)
    kind = rng.random()
    if kind < 0.15:
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 2) :]
    elif kind < 0.155 and large:
        text = _large(rng, text)
    elif kind > 0.75 and large:
        text = program(rng)
    combination = rng.choice([*COMBINATIONS, *[None] * 8])
    return context_free.draw_options(rng, text, large) | {"combination": combination}


def check(rng, text, combination, **options):
    """Returns the outcome, for the tally."""
    grammar, refusal, warned = context_free.compiled_with_warnings(
        Grammar.from_gbnf, text, **options
    )
    if refusal and re.search("limit|max_depth", refusal):
        assert "rule" in refusal, refusal
        return "refused"
    if refusal and re.search(r"line \d+, column \d+|to start from", refusal):
        return "malformed"
    if len(text) > 2000 or re.search(r"\d{3}[,}]", text):
        return "unjudged"
    start = "root"
    if combination and grammar:
        has_free_text = "[^,]" in combination
        combine = lambda part, max_depth: COMBINATIONS[combination](part)  # noqa: E731
        grammar, fault, more = context_free.compiled_with_warnings(combine, grammar, **options)
        if fault:
            assert "limit" in fault or not has_free_text, fault
            return "not combined"
        text, start = f"{text}\ncombined ::= {combination}", "combined"
        warned = warned or more or has_free_text  # Free text may lose an ambiguous text.
    oracle = Oracle(text.replace("\r\n", "\n"), start)
    written, others = context_free.texts_to_judge(rng, grammar, oracle)
    valid = set(filter(oracle.accepts, written | others))
    return context_free.verdict(grammar, refusal, warned, written, others, valid)
