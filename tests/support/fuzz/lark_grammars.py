"""Random Lark grammars, judged by Lark's Earley parser with the `dynamic_complete` lexer."""

import re
import warnings

from jaxkern import Grammar

from ..oracles.lark import Oracle
from ..time_limit import OutOfTime, processor_seconds
from . import context_free

LITERALS = ['"a"', '"b"', '"ab"', '"A"i', '","', '" "', '"é"', '"("', '")"', '"a".."c"', r'"\n"']
ATOMS = [*"aab ,.", "[ab]", "[^a]", r"\(", r"\n", r"[a-z]"]
ASSERTIONS = [r"\b", r"\B", "^", "$", "(?!a)", "(?=b)", "(?! b)", "(?<!a)", "(?<=[ b])", "(?<!ab)"]
QUANTIFIERS = ["*", "+", "?", "*?", "+?", "??", "{1,2}", "{0,2}?", "{2,}"]
COMMON = ["WS", "WS_INLINE", "ESCAPED_STRING", "NUMBER", "CNAME", "NEWLINE", "C_COMMENT"]
IGNORED = ['" "', '" "', "/ +/", r"/[ \n]+/", r"/,[^\n]*/", "/,.*?,/", "/( b)+/", "T"]
BRACKETS = [('"("', '")"'), ('"("', '")"'), ('"["', '"]"'), ('"a("', '")"'), ('"a"', '"b"')]
REPEATS = ["*", "+", "? ", "~2", "~0..2"]
PIECES = [*'"[]()|*{}/\\~:.%\n aA1', "->", "%declare D\n", "%import ", "%ignore ", "..", "~2..1"]


def _regex(rng, depth, asserting):
    def item():
        if asserting and rng.random() < 0.3:
            return rng.choice(ASSERTIONS)
        atom = rng.choice(ATOMS)
        if depth and rng.random() < 0.3:
            atom = f"({_regex(rng, depth - 1, asserting)}{rng.choice(['', '', '|'])})"
        return atom + rng.choice(QUANTIFIERS) * (rng.random() < 0.4)

    options = range(rng.choice([1, 1, 2]))
    return "|".join("".join(item() for _ in range(rng.randint(1, 3))) for _ in options)


def _pattern(rng):
    if rng.random() < 0.6:
        return rng.choice(LITERALS)
    pattern = _regex(rng, 2, asserting=rng.random() < 0.2)
    # Lark refuses a terminal that may be empty, as most random ones may.
    form = rng.choice(["{}", "a({})", "({})b", "({})[ab ]", "[ab ]({})"])
    return f"/{form.format(pattern)}/{rng.choice(['', '', '', 'i', 's', 'm'])}"


def _body(rng, names, depth):
    def item():
        kind = rng.random()
        if kind < 0.35 and names:
            text = rng.choice(names)
        elif kind < 0.5 and depth and names:
            opening, closing = rng.choice(BRACKETS)
            return f"{opening} {rng.choice(names)} {closing}"
        elif kind < 0.6 and depth:
            text = rng.choice(["({})", "[{}]"]).format(_body(rng, names, depth - 1))
        else:
            text = _pattern(rng)
        return text + rng.choice(REPEATS) * (rng.random() < 0.2)

    options = range(rng.choice([1, 1, 2, 3]))
    return " | ".join(" ".join(item() for _ in range(rng.choice([1, 1, 2, 3]))) for _ in options)


def _large(rng, text):
    size = rng.choice([20, 90, 1000, 30_000])
    chain = lambda name, body: "".join(  # noqa: E731
        f"{name}{i}: {body.replace('@', f'{name}{i + 1}')}\n" for i in range(size)
    )
    makers = [
        lambda: f"c0: inner~{size}\n",
        lambda: "c0: " + "inner? " * size + "\n",
        lambda: "c0: " + "(inner " * size + ")? " * size + "\n",
        lambda: "c0: C0\n" + chain("C", rng.choice(["@ @", '"a" @ | "b"', "@+"])),
        lambda: "c0: C0\nC0: " + " | ".join(f'"k{i}"i' for i in range(size)) + "\n",
        lambda: "c0: grow{inner}\ngrow{p}: p | grow{grow{p}}\n",
        lambda: f"c0: /(?<!a.{{{size}}})b(?!.*a.{{{size}}})/ inner\n",
        lambda: chain("c", rng.choice(["@ @", '"a" @ | inner', r'/\ba+\b/ @ | "(" @ ")"'])),
    ]
    rules = f'start: c0\nc{size}: inner\nC{size}: "a"\n{text.replace("start", "inner")}\n'
    return rules + rng.choice(makers)()


def draw(rng, large):
    rules = ["start", "x", "y"][: rng.randint(1, 3)]
    common = rng.choice(COMMON)
    names = [*rules, *rules[1:], "T", common, 'list{x, ","}' if "x" in rules else "T"]
    lines = [f"{rng.choice(['', '?', '!'])}{r}: {_body(rng, names, 1)}" for r in rules]
    lines += [f"T: {_pattern(rng)} {rng.choice(['', '|', ''])} {_body(rng, [], 1)}"]
    lines += ["list{item, sep}: item (sep item)* -> items", f"%import common.{common}"]
    lines += [f"%ignore {rng.choice([*IGNORED, common])}" for _ in range(rng.choice([0, 1, 1, 2]))]
    if rng.random() < 0.1:
        lines.append(f"{rng.choice(['%extend', '%override'])} {rng.choice([*rules, 'T'])}: /ba?/")
    text, kind = "\n".join(lines), rng.random()
    if kind < 0.15:
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 2) :]
    elif kind < 0.16 and large:
        text = _large(rng, text)
    return context_free.draw_options(rng, text, large)


def _oracle(text):
    """None if Lark refuses the grammar, which it does with many kinds of exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Oracle(text)
    except Exception:
        return None


def check(rng, text, **options):
    """Returns the outcome, for the tally."""
    grammar, refusal, warned = context_free.compiled_with_warnings(
        Grammar.from_lark, text, **options
    )
    if refusal and re.search("limit|max_depth|not supported|%declare", refusal):
        assert re.search("rule|terminal|%ignore|line", refusal), refusal
        return "refused"
    if len(text) > 1000 or re.search(r"grow|~\d\d|(inner\? ){9}|C20", text):
        return "unjudged"
    if (oracle := _oracle(text)) is None:
        # Lark also refuses some faults in rules that are never used, or in how it builds trees.
        assert not refusal or re.search(r"line \d+, column \d+|to start from|no text", refusal)
        return "malformed"
    written, others = context_free.texts_to_judge(rng, grammar, oracle)
    try:
        with processor_seconds(2):
            valid = set(filter(oracle.accepts, written | others))
    except OutOfTime:
        return "unjudged"
    return context_free.verdict(grammar, refusal, warned, written, others, valid)
