"""Reads a reply back into its reasoning, its content and its calls."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxkern._tools import argument_parser
from jaxkern._tools.argument_parser import Mismatch
from jaxkern._tools.definitions import Definition
from jaxkern._tools.styles import ID, ID_CHARACTERS, ID_LENGTH, NAME, Layout, around_name
from jaxkern.grammar._limits import shown


class ToolCall(NamedTuple):
    """One call in a reply.

    Attributes:
        name: The tool's.
        arguments: As `json.loads` would give them, and valid under the tool's schema.
    """

    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    """What `Tools.parse` reads. The line feeds that set the parts apart are left out.

    Attributes:
        reasoning: The text of the reasoning block, or "".
        content: The text for the user, or "".
        calls: In the order written.
    """

    reasoning: str
    content: str
    calls: list[ToolCall]


def parse(layouts: Sequence[Layout], tools: Mapping[str, Definition], text: str) -> Reply:
    mismatches: list[Mismatch] = []
    readers = [_Reader(layout, tools, text, mismatches) for layout in layouts]
    # Reasoning that the prompt opened is the last resort, as an argument may hold its closer.
    readings = [reader.replies() for reader in readers] + [reader.reasoned(0) for reader in readers]
    for reply in itertools.chain(*readings):
        return reply
    furthest = max(mismatches, key=lambda mismatch: mismatch.position)
    rest = text[furthest.position :]
    found = f"before {rest[:60]!r}" if rest else "where the text ends"
    raise ValueError(f"Tools.parse: {furthest.problem}, at position {furthest.position}, {found}")


@functools.lru_cache(maxsize=256)
def _pattern(fixed: str) -> re.Pattern[str]:
    return re.compile(f"[{ID_CHARACTERS}]{{{ID_LENGTH}}}".join(map(re.escape, fixed.split(ID))))


class _Reader:
    """Follows `reply_grammar`, and backtracks where a template has several spellings."""

    def __init__(
        self, layout: Layout, tools: Mapping[str, Definition], text: str, mismatches: list[Mismatch]
    ) -> None:
        self.layout, self.tools, self.text, self.mismatches = layout, tools, text, mismatches
        self.calls_tried: set[int] = set()

    def replies(self) -> Iterator[Reply]:
        """With a reasoning block, and then with none."""
        reasoning, excluded = self.layout.reasoning, self.layout.not_in_reasoning
        for start in self.after(reasoning.before, 0):
            if not self.text_ends(start, excluded, reasoning.after):
                self.note(len(self.text), "the reasoning is not closed")
            yield from self.reasoned(start)
        yield from self.body("", 0)

    def reasoned(self, start: int) -> Iterator[Reply]:
        closers = self.layout.reasoning.after
        for end in self.text_ends(start, self.layout.not_in_reasoning, closers):
            for rest in self.after(closers, end):
                yield from self.body(self.text[start:end].strip("\n"), rest)

    def body(self, reasoning: str, start: int) -> Iterator[Reply]:
        layout = self.layout
        yield from self.with_calls(reasoning, "", start)
        closers = [end + opening for end in layout.preamble.after for opening in layout.openings]
        for first in self.after(layout.preamble.before, start):
            for end in self.text_ends(first, layout.not_in_content, closers):
                for rest in self.after(layout.preamble.after, end):
                    yield from self.with_calls(reasoning, self.text[first:end].rstrip("\n"), rest)
        for first in self.expect(layout.answer.before, start):
            for content in self.last_text(first, layout.answer.after):
                yield Reply(reasoning, content, [])

    def with_calls(self, reasoning: str, content: str, start: int) -> Iterator[Reply]:
        layout = self.layout
        if start in self.calls_tried or not self.after(layout.openings, start):
            return
        self.calls_tried.add(start)
        calls: list[ToolCall] = []
        ends: list[int] = []
        starts = self.after(layout.calls.before, start)
        while found := next(self.calls_at(starts), None):
            call, ends = found
            calls.append(call)
            separator = layout.style.separator
            starts = [] if separator is None else self.after([separator], *ends)
        for end in self.expect(layout.calls.after, *ends):
            if layout.style.text_after_calls:
                for more in self.last_text(end, [""]):
                    yield Reply(reasoning, content + more, calls)
            elif end == len(self.text):
                yield Reply(reasoning, content, calls)
            else:
                self.note(end, "expected the reply to end after its calls")

    def calls_at(self, starts: list[int]) -> Iterator[tuple[ToolCall, list[int]]]:
        """Each call that can be read at one of `starts`, and the positions at which it may end."""
        layout = self.layout
        for name, start in sorted(self.names_at(starts), key=lambda found: -found[1]):
            schema = self.tools[name].parameters
            try:
                value, end = argument_parser.read(
                    layout.style.syntax, name, schema, self.text, start
                )
            except Mismatch as mismatch:
                self.mismatches.append(mismatch)
                continue
            if ends := self.expect(layout.call.after, end):
                yield ToolCall(name, value), ends

    def names_at(self, starts: list[int]) -> Iterator[tuple[str, int]]:
        """The tools whose calls start there, each with the position of its arguments."""
        for spelling in self.layout.call.before:
            for at in self.after([spelling.partition(NAME)[0]], *starts):
                self.note(at, f"expected the name of a tool, one of {shown([*self.tools])}")
                for name in self.tools:
                    _, written, rest = around_name(spelling, name)
                    if self.text.startswith(written, at):
                        yield from ((name, end) for end in self.after([rest], at + len(written)))

    def last_text(self, start: int, closers: Sequence[str]) -> Iterator[str]:
        """The free text from `start` on, if the reply ends with it and one of `closers`."""
        limit, marker = self.limit(start, self.layout.not_in_content)
        for closer in closers:
            end = len(self.text) - len(closer)
            if start <= end <= limit and self.text.endswith(closer):
                yield self.text[start:end]
        if marker:
            self.note(
                limit + 1 - len(marker), f"{marker!r} is out of place or starts no valid call"
            )
        else:
            self.note(limit, f"expected {closers[0]!r}")

    def limit(self, start: int, excluded: Sequence[str]) -> tuple[int, str]:
        """How far free text may run from `start`, and the marker, if any, that stops it."""
        found = [(self.text.find(marker, start), marker) for marker in excluded]
        limits = [(at + len(marker) - 1, marker) for at, marker in found if at >= 0]
        return min(limits, default=(len(self.text), ""))

    def text_ends(self, start: int, excluded: Sequence[str], closers: Iterable[str]) -> list[int]:
        """The positions at which free text from `start` may give way to one of `closers`."""
        limit, _ = self.limit(start, excluded)
        ends = set()
        for pattern in map(_pattern, closers):
            at = start
            while at <= limit and (match := pattern.search(self.text, at)):
                ends.add(match.start())
                at = match.start() + 1
        return sorted(end for end in ends if end <= limit)

    def after(self, spellings: Iterable[str], *starts: int) -> list[int]:
        """The positions after any of `spellings` at any of `starts`, the furthest first."""
        matches = (_pattern(fixed).match(self.text, at) for fixed in spellings for at in starts)
        return sorted({match.end() for match in matches if match}, reverse=True)

    def expect(self, spellings: Sequence[str], *starts: int) -> list[int]:
        ends = self.after(spellings, *starts)
        if starts and not ends:
            self.note(starts[0], f"expected {spellings[0]!r}")
        return ends

    def note(self, position: int, problem: str) -> None:
        self.mismatches.append(Mismatch(position, problem))
