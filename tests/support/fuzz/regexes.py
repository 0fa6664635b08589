"""Random patterns, judged by `re` in Python's dialect and by `regress` in ECMA-262's."""

import itertools
import json
import re
import unicodedata

import regress

from jaxkern import Grammar

from ..time_limit import OutOfTime, compiled, processor_seconds
from .texts import random_texts

LETTERS = "abAé٣ \n😀"
SHORT_TEXTS = ["".join(text) for n in range(3) for text in itertools.product(LETTERS, repeat=n)]
ODD_LETTERS = 'kK\u212asS\u017fßẞiI\u0130\u0131µμ\u03c3ςǅ\u0345_-]\\"\r\0\x1c\x85\u2028\U0010ffff'
ATOMS = [
    *"abAé.😀 ",
    *[r"\n", r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"\x61", r"\u00c9", r"\141"],
    *["[ab]", "[^a]", "[a-é]", r"[^\W\d]", r"[\s😀-🙏]", "[]a]", "[B-a-]"],
]
ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B"]
REPEATS = ["*", "+", "?", "*?", "+?", "??", "{2}", "{,2}", "{1,}", "{0}", "{1,2}?"]
LOOKS = ["(?={})", "(?!{})", "(?<={})", "(?<!{})"]
ECMA_GROUPS = ["({})", "(?:{})", "(?i:{})", "(?s:{})", "(?m:{})", "(?-i:{})"]
GROUPS = [*ECMA_GROUPS, "(?#x)({})", r"(?#\))({})", "(?x:{})", "(?x:#\\\n(\n{})", "(?P<n>{})"]
FLAGS = ["", "", "(?i)", "(?a)", "(?s)", "(?mai)", "(?x)"]
PIECES = [
    *"a1,-^$*+?|.()[]{}\\:x#0789 \n<>=!PNUuci\ud800",
    *["(?", "(?P<n>", "(?<n>", "(?a:", "(?u)", "(?L)", "(?i-i:", "[^", "{2,1}", "{1,", r"\b"],
    *[r"\N{DIGIT ONE}", r"\U0010ffff", r"\ud83d", r"\ude00", r"\u{61}", r"\400", r"\p{Lu}"],
    *["(?#", r"\P{Lu}", "(?=", "(?<!"],
]
# Syntax that jaxkern reads on purpose and `re` does not.
EXTENSIONS = r"\\[pPz]|\(\?<\w"
# `regress` has a later Unicode than Python, so it knows characters that are unassigned here.
USES_UNICODE_TABLES = r"\\[pP]|\(\?\w*i"
# Patterns that an oracle gets wrong. `regress` mishandles lone surrogates, repeats `\b`, reads a
# plus sign after `\u` as a digit, and under `i` finds k and s in `[\W]`. Under both `a` and `i`,
# `re` folds the case of a range that passes U+FFFF as Unicode.
MISJUDGED = {
    True: r"\\ud[89a-f]|\\[bB][*+?{]|\\u(\+[0-9a-fA-F]{3}|\{\+)|\(\?\w*i[\s\S]*\[(\\.|[^]\\])*\\W",
    False: r"(?s)^(?=.*\(\?\w*a)(?=.*\(\?\w*i).*-(\\U|[\U00010000-\U0010ffff])",
}


def _structured(rng, depth, ecma):
    def literal():
        return "\\" + c if (c := rng.choice(ODD_LETTERS)) in "]\\" else c

    def item():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b", r"\B"] if ecma else ANCHORS)
        if rng.random() < 0.15:
            # Python's look-behind has a fixed width, which a random body seldom has.
            fixed = "".join(
                rng.choices([*ATOMS, "$", r"\b", "(?!a)", "(?<=b)"], k=rng.randint(1, 2))
            )
            body = _structured(rng, depth - 1, ecma) if depth and rng.random() < 0.6 else fixed
            return rng.choice(LOOKS).format(body)
        atom = rng.choice(ATOMS)
        if rng.random() < 0.2:
            span = "-".join(sorted([literal(), literal()], key=lambda text: text[-1]))
            atom = rng.choice([literal(), f"[{span}]", f"[^{span}\\d]", f"[{literal()}a]"])
        if depth and rng.random() < 0.35:
            atom = rng.choice(ECMA_GROUPS if ecma else GROUPS).format(
                _structured(rng, depth - 1, ecma)
            )
        return atom + rng.choice(REPEATS) * (rng.random() < 0.45)

    options = range(rng.choice([1, 1, 2, 3]))
    return "|".join("".join(item() for _ in range(rng.randint(0, 3))) for _ in options)


def _large(rng, part):
    size = rng.choice([20, 90, 1000, 30_000])
    wide = lambda: chr(rng.randrange(0x10000, 0x110000))  # noqa: E731
    makers = [
        lambda: f"(?:{part}){{{size}}}",
        lambda: f"(?:(?:{part}){{0,{size}}}){{{size},}}",
        lambda: f".*(?:{part}).{{{size}}}",
        lambda: part * size,
        lambda: f"(?:(?!.*{part}.{{{size}}}).)*",
        lambda: "(?=.(?<!" * size + "a" + "))" * size + part,
        lambda: "(" * size + part + ")*" * size,
        lambda: "|".join(wide() + part[:2] for _ in range(size)),
        lambda: "(?i)" + "".join(f"[\\w{wide()}-\U0010ffff]" for _ in range(size)),
    ]
    return rng.choice(makers)()


def draw(rng, large):
    ecma = rng.random() < 0.3
    pattern = ("" if ecma else rng.choice(FLAGS)) + _structured(rng, rng.randint(0, 2), ecma)
    kind = rng.random()
    if kind < 0.35:
        pattern = "".join(rng.choices(PIECES, k=rng.randint(1, 7)))
    elif kind < 0.55:
        at = rng.randint(0, len(pattern))
        pattern = pattern[:at] + rng.choice(PIECES) + pattern[at + rng.randint(0, 2) :]
    elif kind < 0.553 and large:
        pattern = _large(rng, _structured(rng, 1, ecma))
    return {"pattern": pattern, "ecma": ecma}


def _oracle(pattern, ecma):
    """A judge of texts, or None if the pattern is malformed."""
    try:
        return regress.Regex(pattern, "u").find if ecma else re.compile(pattern).fullmatch
    except (re.error, regress.RegressError, OverflowError, RecursionError, ValueError):
        return None


def check(rng, pattern, ecma):
    """Returns the outcome, for the tally."""
    if ecma:
        grammar, refusal = compiled(
            Grammar.from_json_schema, {"type": "string", "pattern": pattern}
        )
    else:
        grammar, refusal = compiled(Grammar.from_regex, pattern)
    if refusal and re.search("limit|not supported", refusal):
        return "refused"
    # `regress` cannot be interrupted, and unlike `re` it backtracks without end on empty loops.
    if ecma and (len(pattern) > 60 or re.search(r"\)[*+{].*\)[*+{]", pattern)):
        return "unjudged"
    if len(pattern) > 2000 or re.search(MISJUDGED[ecma], pattern):
        return "unjudged"
    texts = random_texts(rng, grammar, [0, 2, 3, 4, 6, 9])
    texts = [json.loads(text) for text in texts] if ecma else texts
    texts += [text[:-1] for text in texts] + [text.swapcase() for text in texts]
    texts += [*SHORT_TEXTS, *ODD_LETTERS]
    texts += ["".join(rng.choices(LETTERS + pattern[:40], k=rng.randint(1, 4))) for _ in range(40)]
    texts = [text for text in texts if len(text) < 12 and not re.search("[\ud800-\udfff]", text)]
    if ecma and re.search(USES_UNICODE_TABLES, pattern):
        texts = [text for text in texts if "Cn" not in map(unicodedata.category, text)]
    try:
        with processor_seconds(1):
            oracle = _oracle(pattern, ecma)
            expected = set(filter(oracle, texts)) if oracle else None
    except OutOfTime:
        return "unjudged"
    if oracle is None:
        # Schemas in the wild rely on what ECMA-262 allows without the `u` flag.
        assert ecma or re.search(EXTENSIONS, pattern) or "position" in (refusal or ""), "malformed"
        return "malformed"
    if refusal:
        assert re.search("matches no text|nothing satisfies", refusal), refusal
    spell = (lambda text: json.dumps(text, ensure_ascii=False)) if ecma else str
    found = {text for text in texts if grammar and grammar.matches(spell(text))}
    assert found == expected, f"disagree on {sorted(found ^ expected)[:5]}"
    return "agreed"
