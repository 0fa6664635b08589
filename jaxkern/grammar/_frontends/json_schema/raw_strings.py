"""What the syntaxes share whose strings have no escapes, and end at a delimiter."""

from collections.abc import Iterable

from jaxkern.grammar._frontends.json_schema.shapes import String
from jaxkern.grammar._frontends.json_schema.writer import Writer, texts_and_bound
from jaxkern.grammar._nfa import Rule
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.languages import Language

_ASCII = charset.span(0, 0x7F)


class RawStringWriter(Writer):
    """No raw string holds its `delimiter`, or any of `excluded`."""

    delimiter: str

    def __init__(
        self, whitespace: Language, extra_properties: bool, excluded: Iterable[str] = ()
    ) -> None:
        super().__init__(whitespace, extra_properties)
        self.raw_texts = languages.without_markers([self.delimiter, *excluded])

    def raw_string(self, shape: String, within: Language) -> tuple[Rule, int, list[int]]:
        """A rule, and the first and last states of the text in it. The caller adds delimiters.

        A character such as `<` may be text or start the closing delimiter. It is counted while it
        may still be text, and nothing in the delimiter depends on the count, so a bound is exact.
        """
        language, longest = texts_and_bound(shape, within, _ASCII)
        rule, opened = self.nfa.add_rule(longest), self.nfa.add_state()
        return rule, opened, self.plain.write(language, opened, counted=longest is not None)

    def literal(self, text: str, sources: Iterable[int], target: int) -> None:
        """Adds `text`, which is ASCII and has two characters or more, after each of `sources`."""
        first, rest = charset.single(text[0]), self.nfa.add_state()
        for source in sources:
            # A state of free text may have no edge of its own for a plain character but those of
            # its language, or the mask's shortcut would miss it.
            state = source
            if first & charset.PLAIN and source in self.nfa.free_text:
                state = self.nfa.add_state()
                self.nfa.add_epsilon(source, state)
            self.nfa.add_edge(state, first, rest)
        self.nfa.add_bytes(rest, text[1:].encode(), target)

    def bare(self, keys: String, allowed: Language, source: int, target: int) -> None:
        """A key with no quotes: the one that `keys` names, or any of its keys that is `allowed`."""
        if keys.values is None:
            self.text(keys.sure & allowed & self.raw_texts, source, target)
        elif keys.values[0].isascii() and keys.values[0]:
            self.nfa.add_bytes(source, keys.values[0].encode(), target)
        else:
            self.text(languages.one_of(keys.values), source, target)
