"""The texts of a Lark grammar, as Lark itself judges them."""

import collections
import functools
import re

import lark

from jaxkern import Grammar, GrammarError

from ..fuzz.texts import random_texts
from . import earley


@functools.lru_cache(maxsize=1024)
def _writer(pattern):
    """Writes texts that are likely to match. Lark has the last word, so this need not be right."""
    try:
        return Grammar.from_regex(re.sub(r"\\[bB]|\(\?<?[=!][^()]*\)", "", pattern))
    except GrammarError:
        return None


class Oracle:
    def __init__(self, text, start="start"):
        # A forest, since building a tree takes longer and fails for some cyclic grammars.
        self._parser = lark.Lark(text, start=start, lexer="dynamic_complete", ambiguity="forest")
        rules = collections.defaultdict(list)
        for rule in self._parser.rules:
            body = (s if s.is_term else str(s.name) for s in rule.expansion)
            rules[str(rule.origin.name)].append(tuple(body))
        self._deriver = earley.Deriver(dict(rules), start)

    def accepts(self, text):
        try:
            self._parser.parse(text)
        except lark.UnexpectedInput:
            return False
        except RuntimeError as error:  # Lark's failed check for a text with several forests.
            assert "multiple start symbol" in str(error)
        return True

    def propose(self, rng, choices):
        """Terminals that the rules derive, with ignored text between all, some or none of them."""
        terminals = self._deriver.derive(rng, choices) if self._deriver else []
        ignored = self._parser.ignore_tokens
        odds = rng.choice([0, 0.5, 1]) if ignored else 0
        names = []
        for terminal in terminals:
            names += [terminal.name, *(rng.choices(ignored) if rng.random() < odds else ())]
        return "".join(self._text_of(rng, name) for name in names)

    def _text_of(self, rng, name):
        pattern = self._parser.get_terminal(name).pattern.to_regexp()
        return "".join(random_texts(rng, _writer(pattern), [rng.randint(0, 5)]))
