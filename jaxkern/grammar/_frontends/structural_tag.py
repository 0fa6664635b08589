"""The front end for XGrammar's structural tags: JSON that describes text with tagged parts in it.

Each kind of format becomes an expression of the rule IR. Free text never holds the end of the
nearest tag round it, so every method is given those `ends`. A trigger takes effect where it first
occurs, so text and tags alternate as in

    (text_before(trigger) tag)* text
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from jaxkern.grammar._frontends import json_schema, regex
from jaxkern.grammar._frontends.json_schema import loading
from jaxkern.grammar._frontends.json_schema.gemma import GemmaWriter
from jaxkern.grammar._frontends.json_schema.parameter_tags import LooseParameterWriter
from jaxkern.grammar._frontends.json_schema.parts import Parts, within
from jaxkern.grammar._frontends.json_schema.writer import Writer
from jaxkern.grammar._frontends.markers import with_markers
from jaxkern.grammar._frontends.tag_fields import Fields
from jaxkern.grammar._ir import (
    AnyText,
    Choice,
    Expression,
    Marker,
    Regular,
    Repeat,
    Sequence,
    Token,
)
from jaxkern.grammar._limits import GrammarError, shown, spend
from jaxkern.grammar._regular import charset, languages
from jaxkern.grammar._regular.languages import Language

Ends: TypeAlias = tuple[str, ...]
# Compiles a grammar's text, for each value of a `grammar` format's `syntax`.
Notations: TypeAlias = Mapping[str, Callable[[str], Expression]]
_REPEATS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_RAW_STRING_WRITERS = {"qwen_xml": LooseParameterWriter, "gemma": GemmaWriter}


def translate(tag: Any, notations: Notations) -> Expression:
    if hasattr(tag, "model_dump"):
        tag = tag.model_dump(by_alias=True)
    if not isinstance(tag, Mapping):
        tag = loading.parse("from_structural_tag: tag", tag, "the structural tag")
    loading.checked_keys(tag)
    translator, top = _Translator(notations), Fields(tag, "#")
    if top.get("type", str, "structural_tag") != "structural_tag":
        expression = translator.format(top, ())
    elif "structures" in tag:
        expression = translator.legacy(top)
    else:
        expression = translator.format(top.child("format"), ())
    top.check_all_read()
    for parts in translator.parts.values():
        parts.check_satisfiable()
    return expression


class _Translator:
    def __init__(self, notations: Notations) -> None:
        self.notations = notations
        self.parts: dict[object, Parts] = {}  # By the options that a writer takes.

    def format(self, node: Fields, ends: Ends) -> Expression:
        spend(20)
        expression = self.of_kind(node.get("type", str), node, ends)
        node.check_all_read()
        return expression

    def of_kind(self, kind: str, node: Fields, ends: Ends) -> Expression:
        match kind:
            case "const_string":
                return with_markers(node.get("value", str))
            case "token":
                return _token(node.token("token"))
            case "regex":
                with within(node.at("pattern")):
                    parsed = regex.parse(node.get("pattern", str), ecma=True)
                    with parsed.blamed():  # The whole text must match, as in Python's dialect.
                        return Regular(regex.language_of(parsed._replace(ecma=False)))
            case "grammar":
                notation = self.notations[node.one_of("syntax", [*self.notations])]
                text = node.get("grammar", str)
                with within(node.at("grammar")):
                    return notation(text)
            case "json_schema":
                style = node.one_of("style", ["json", *_RAW_STRING_WRITERS])
                return self.schema(node, "json_schema", style)
            case "qwen_xml_parameter":
                return self.schema(node, "json_schema", "qwen_xml")
            case "any_text" | "any_tokens":
                return self.free_text(node, ends, by_token=kind == "any_tokens")
            case "sequence" | "or":
                elements = tuple([self.format(each, ends) for each in node.children("elements")])
                return Sequence(elements) if kind == "sequence" else Choice(elements)
            case "optional" | "star" | "plus" | "repeat":
                least, most = _REPEATS.get(kind) or node.bounds()
                return Repeat(self.format(node.child("content"), ends), least, most)
            case "tag":
                return self.tag(node)[1]
            case "tags_with_separator":
                tags = Choice(tuple([self.tag(each)[1] for each in node.children("tags")]))
                least, most = _counts(node)
                return Repeat(tags, least, most, with_markers(node.get("separator", str)))
            case "triggered_tags" | "token_triggered_tags":
                return self.triggered_tags(node, ends, by_token=kind != "triggered_tags")
            case "dispatch" | "token_dispatch":
                return self.dispatch(node, ends, by_token=kind != "dispatch")
            case "exclude_token":
                node.refuse("type", "a grammar reads bytes, and cannot count tokens")
        raise GrammarError(f"{node.at('type')}: there is no format {shown(kind)}")

    def schema(self, node: Fields, key: str, style: str) -> Expression:
        if node.get("any_order", bool, False):
            node.refuse("any_order", "it would admit objects that break the schema")
        excluded, most = node.texts("excludes"), node.count("max_whitespace_cnt")
        if excluded and style == "json":
            node.refuse("excludes", "JSON's strings have escapes")
        if (options := (style, excluded, most)) not in self.parts:
            pattern = r"\s" + ("*" if most is None else f"{{0,{most}}}")
            spaces = json_schema.whitespace_language(node.at("max_whitespace_cnt"), pattern)
            raw = _RAW_STRING_WRITERS.get(style)
            self.parts[options] = Parts(
                raw(spaces, False, excluded) if raw else Writer(spaces, False)
            )
        return self.parts[options].add(node.schema(key), node.at(key), objects_only=False)

    def free_text(self, node: Fields, ends: Ends, *, by_token: bool) -> Expression:
        if node.count("max_tokens") is not None:
            node.refuse("max_tokens", "a grammar reads bytes, and cannot count tokens")
        excluded = (*_excluded(node, by_token), *ends)
        longest = node.count("max_chars")
        if longest is None:
            return AnyText(excluded)
        with within(node.at("max_chars")):
            return Regular(languages.without_markers(excluded) & languages.of_length(0, longest))

    def tag(self, node: Fields) -> tuple[str | int, Expression]:
        """Its `begin`, as a text or a token's id, and the whole tag."""
        node.one_of("type", ["tag"])
        begins, opening = _delimiter(node, "begin")
        ends, closing = _delimiter(node, "end")
        if len(begins) != 1:
            raise GrammarError(f"{node.at('begin')}: must be one string or token")
        texts = tuple(end for end in ends if isinstance(end, str) and end)
        content = self.format(node.child("content"), texts)
        node.check_all_read()
        return begins[0], Sequence((opening, content, closing))

    def triggered_tags(self, node: Fields, ends: Ends, *, by_token: bool) -> Expression:
        triggers = (
            node.tokens("trigger_tokens") if by_token else node.texts("triggers", needed=True)
        )
        tags = [(each, *self.tag(each)) for each in node.children("tags")]
        cases = _by_trigger(triggers, tags, exact=by_token)
        return _dispatch(triggers, cases, (*_excluded(node, by_token), *ends), *_counts(node))

    def legacy(self, node: Fields) -> Expression:
        """The older form, with `structures` and `triggers`."""
        tags = []
        for each in node.children("structures"):
            begin, end = each.get("begin", str), each.get("end", str)
            parts = (with_markers(begin), self.schema(each, "schema", "json"), with_markers(end))
            each.check_all_read()
            tags.append((each, begin, Sequence(parts)))
        triggers = node.texts("triggers", needed=True)
        return _dispatch(triggers, _by_trigger(triggers, tags, exact=False), (), 0, None)

    def dispatch(self, node: Fields, ends: Ends, *, by_token: bool) -> Expression:
        cases: list[tuple[str | int, Expression]] = []
        for rule in node.pairs("rules"):
            trigger = rule.token("0") if by_token else rule.text("0")
            opening = _token(trigger) if by_token else with_markers(str(trigger))
            cases.append((trigger, Sequence((opening, self.format(rule.child("1"), ends)))))
        most = None if node.get("loop", bool, True) else 1
        excluded = _excluded(node, by_token)  # XGrammar does not add `ends` to these.
        return _dispatch([trigger for trigger, _ in cases], cases, excluded, 0, most)


def _token(token: str | int) -> Expression:
    return Marker(token) if isinstance(token, str) else Token(token)


def _delimiter(tag: Fields, key: str) -> tuple[list[str | int], Expression]:
    given = tag.get(key, (str, list, tuple, Mapping))
    if isinstance(given, Mapping):
        node = tag.child(key)
        node.one_of("type", ["token"])
        token = node.token("token")
        node.check_all_read()
        return [token], _token(token)
    texts = [given] if isinstance(given, str) else tag.strings(key)
    return [*texts], Choice(tuple(map(with_markers, texts)))


def _excluded(node: Fields, by_token: bool) -> tuple[str, ...]:
    if not by_token:
        return node.texts("excludes")
    tokens = node.tokens("exclude_tokens", needed=False)
    if not all(isinstance(token, str) for token in tokens):
        node.refuse("exclude_tokens", "a grammar knows no vocabulary, so give each token's text")
    return tuple(map(str, tokens))


def _counts(node: Fields) -> tuple[int, int | None]:
    most = 1 if node.get("stop_after_first", bool, False) else None
    return int(node.get("at_least_one", bool, False)), most


def _by_trigger(
    triggers: Iterable[str | int],
    tags: Iterable[tuple[Fields, str | int, Expression]],
    *,
    exact: bool,
) -> list[tuple[str | int, Expression]]:
    distinct, cases = dict.fromkeys(triggers), []
    for node, begin, tag in tags:
        spend(len(distinct) // 4)
        is_text = isinstance(begin, str) and not exact
        found = [t for t in distinct if (str(begin).startswith(str(t)) if is_text else begin == t)]
        if len(found) != 1:
            raise GrammarError(
                f"{node.at('begin')}: must start with exactly one of the triggers, and "
                f"{shown(begin)} starts with {len(found)}"
            )
        cases.append((found[0], tag))
    return cases


def _dispatch(
    triggers: Iterable[str | int],
    cases: list[tuple[str | int, Expression]],
    excluded: Ends,
    least: int,
    most: int | None,
) -> Expression:
    """Free text, in which each trigger starts one of its cases. Any that is needed comes first."""
    markers = (*(trigger for trigger in triggers if isinstance(trigger, str)), *excluded)
    text, language = AnyText(markers), languages.without_markers(markers)
    leads: dict[str | int, Expression] = {}
    by_lead: dict[Expression, list[Expression]] = {}
    for trigger, case in cases:
        if isinstance(trigger, str) and trigger.endswith(excluded):
            continue
        if trigger not in leads:
            before = _ending_before(language, trigger) if isinstance(trigger, str) else None
            leads[trigger] = text if before is None else Regular(before)
        by_lead.setdefault(leads[trigger], []).append(case)
    led = Choice(tuple([Sequence((lead, Choice((*some,)))) for lead, some in by_lead.items()]))
    first = Choice(tuple([case for _, case in cases]))
    if most == 1:
        return first if least else Choice((text, led))
    rest = Sequence((Repeat(led), text))
    return Sequence((first, rest)) if least else rest


def _ending_before(free_text: Language, trigger: str) -> Language | None:
    """The texts after which `trigger` is the first marker to be complete, or None if all are.

    After `a@`, the trigger `@@` would be complete one character early.
    """
    spend(len(free_text.moves) * len(trigger))

    def survives(state: int) -> bool:
        for character in trigger[:-1]:
            wanted = charset.single(character)
            state = next((to for chars, to in free_text.moves[state] if chars & wanted), -1)
            if state < 0:
                return False
        return True

    ending = [survives(state) for state in range(len(free_text.moves))]
    if all(ending):
        return None
    return languages.explore(0, free_text.moves.__getitem__, ending.__getitem__)
