"""Definitions, the options of a grammar, and the errors of `parse`."""

import pickle
import re

import pytest

import jaxkern as jk
from benchmarks.tool_data import STYLES, made_up_tools, written

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "maximum": 9}, "s": {"type": "string"}},
    "required": ["n"],
}


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def hermes(schema=SCHEMA):
    return jk.Tools([{"name": "f", "parameters": schema}], style="hermes")


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}},
        {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA, "strict": True},
        {"name": "f", "description": "d", "inputSchema": SCHEMA},
        {"name": "f", "description": "d", "input_schema": SCHEMA},
        {"type": "custom", "name": "f", "description": "d", "input_schema": SCHEMA},
    ],
)
def test_each_shape_of_definition(definition):
    tools = jk.Tools(iter([definition]), style="hermes")
    function = {"name": "f", "description": "d", "parameters": SCHEMA}
    assert tools.definitions == [{"type": "function", "function": function}]
    assert tools.grammar().matches(call('{"n": 9}'))
    assert not tools.grammar().matches(call('{"n": 10}'))


def test_pydantic_models():
    pydantic = pytest.importorskip("pydantic")

    class Tree(pydantic.BaseModel):
        """Plants one."""

        children: list["Tree"]

    class McpTool(pydantic.BaseModel):
        name: str
        schema_: dict = pydantic.Field(alias="inputSchema")

    given = [Tree, {"name": "g", "parameters": Tree}, McpTool(name="f", inputSchema=SCHEMA)]
    tools = jk.Tools(given, style="hermes")
    tree = '{"children": [{"children": []}]}'
    text = "\n".join([call(tree, "Tree"), call(tree, "g"), call('{"n": 1}')])
    assert tools.grammar().matches(text)
    assert Tree(**tools.parse(text).calls[0].arguments) == Tree(children=[Tree(children=[])])


@pytest.mark.parametrize("style", STYLES)
def test_each_tools_references_are_its_own(style):
    def tool(name, kind):
        properties = {"x": {"$ref": "#/$defs/X"}, "y": {"$ref": "#"}}
        schema = {"$defs": {"X": {"type": kind}}, "type": "object", "properties": properties}
        return {"name": name, "parameters": schema}

    tools = jk.Tools([tool("a", "integer"), tool("b", "array")], style=style)
    grammar = tools.grammar()
    for name, good, bad in [("a", 1, []), ("b", [], 1)]:
        reply = jk.Reply("", "", [(name, {"x": good, "y": {"y": {"x": good}}})])
        assert grammar.matches(written(style, reply))
        assert tools.parse(written(style, reply)) == reply
        assert not grammar.matches(written(style, jk.Reply("", "", [(name, {"y": {"x": bad}})])))


@pytest.mark.parametrize("style", STYLES)
def test_a_hundred_tools_fit_the_default_capacity(style):
    # Numbers have the most states, unless the arguments share them.
    schemas = [{"properties": {f"{k}_{n}": {"type": "number"} for k in "abcde"}} for n in range(50)]
    numeric = [{"name": f"add_{n}", "parameters": schema} for n, schema in enumerate(schemas)]
    grammar = jk.Tools(made_up_tools(50) + numeric, style=style).grammar(reasoning=True)
    vocab = jk.Vocabulary([bytes([byte]) for byte in range(256)] + [None], stop_tokens=256)
    jk.Guide(vocab, [None]).replace(0, grammar)
    for one in [("search_49_records", {"query_49": "a", "limit_49": 99}), ("add_9", {"b_9": 1.5})]:
        assert grammar.matches(written(style, jk.Reply("Hm.", "", [one])))


def test_a_results_schema_is_not_taken_for_misplaced_parameters():
    tools = jk.Tools([{"name": "f", "outputSchema": SCHEMA}], style="hermes")
    assert tools.grammar().matches(call("{}"))


def test_arguments_are_an_object_whatever_the_schema_allows():
    grammar = hermes({}).grammar()
    assert grammar.matches(call('{"a": [1]}')) and not grammar.matches(call("[1]"))


def test_schema_options():
    assert not hermes().grammar(whitespace="").matches(call('{"n": 1}'))
    assert not hermes().grammar().matches(call('{"n": 1, "z": 2}'))
    assert hermes().grammar(extra_properties=True).matches(call('{"n": 1, "z": 2}'))
    tools = hermes({"properties": {"x": {"uniqueItems": True}}})
    with pytest.raises(jk.GrammarError, match="tool 'f': #/properties/x/uniqueItems cannot be"):
        tools.grammar()
    with pytest.warns(UserWarning, match="tool 'f': #/properties/x/uniqueItems") as caught:
        assert tools.grammar(lenient=True).matches(call('{"x": [1, 1]}'))
    assert caught[0].filename == __file__
    assert tools.parse(call('{"x": [1, 1]}')).calls == [("f", {"x": [1, 1]})]


def test_a_tool_is_chosen_by_openais_dict_whatever_its_name():
    tools = pickle.loads(pickle.dumps(jk.Tools([{"name": "none"}, {"name": "f"}], style="hermes")))
    for choice in [{"function": {"name": "none"}}, {"type": "function", "name": "none"}]:
        grammar = tools.grammar(choice)
        assert [grammar.matches(t) for t in (call("{}", "none"), call("{}"), "")] == [1, 0, 0]


def test_no_tools_leave_only_text():
    tools = jk.Tools([], style="hermes")
    assert tools.grammar().matches("Hi") and not tools.grammar().matches(call("{}"))
    with pytest.raises(ValueError, match="there are no tools"):
        tools.grammar("required")


@pytest.mark.parametrize(
    ("definitions", "error", "message"),
    [
        ({"name": "f"}, TypeError, "definitions must be a list of tools"),
        (["f"], TypeError, "definitions[0] must be a dict or a pydantic model, got 'f'"),
        ([{"type": "web_search"}], ValueError, "must be of type 'function', got 'web_search'"),
        ([{"name": "f"}, SCHEMA | {"type": "function"}], ValueError, "definitions[1] has no name"),
        ([{"name": 1}], TypeError, "definitions[0]: name must be a str"),
        ([{"name": "\ud800"}], ValueError, "lone surrogate"),
        ([{"name": "f", "params": SCHEMA}], ValueError, "has a schema under 'params'"),
        ([{"name": "f"}] * 2, ValueError, "two tools are named 'f'"),
        ([{"name": "f", "parameters": []}], TypeError, "parameters of 'f' must be a JSON Schema"),
    ],
)
def test_faulty_definitions(definitions, error, message):
    with pytest.raises(error, match=re.escape(message)):
        jk.Tools(definitions, style="hermes")


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: jk.Tools([], style="qwen"), ValueError, "one of 'hermes', 'llama3'"),
        (lambda: jk.Tools([], style=None), TypeError, "style must be a ToolStyle or"),
        (lambda: hermes().grammar("g"), ValueError, "one of the tools ['f'], got 'g'"),
        (lambda: hermes().grammar(reasoning="yes"), ValueError, "True, False or 'open'"),
        (lambda: hermes().grammar(whitespace="x"), ValueError, "Tools.grammar: whitespace must"),
        (lambda: hermes({"type": "text"}).grammar(), ValueError, "tool 'f': #/type: must be"),
        (lambda: hermes({"type": "string"}).grammar(), ValueError, "tool 'f': nothing that"),
        (lambda: hermes().parse([1, 2]), TypeError, "text must be a str, got list"),
    ],
)
def test_faulty_arguments(action, error, message):
    with pytest.raises(error, match=re.escape(message)):
        action()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (call("{}", "g"), "expected the name of a tool, one of ['f'], at position 22, before 'g"),
        (call("{}"), "the arguments of 'f' break its schema: # lacks 'n'"),
        (call('{"n": 10}'), "#/n may not be 10"),
        (call('{"n": 1, "s": 1.5}'), "#/s may not be 1.5"),
        (call("[]"), "# may not be []"),
        (call('{"n": NaN}'), "NaN is not a JSON number"),
        (call('{"n": 1e999999999}'), "an exponent has over three digits"),
        (call("{'n': 1}"), "the arguments are not JSON"),
        pytest.param(call("[" * 200_000), "nest too deeply", id="deep"),
        (call('{"n": 1}')[:-3], "expected '}\\n</tool_call>', at position 47"),
        (call('{"n": 1}') + " Bye.", "expected the reply to end after its calls"),
        ("Hi <tool_call>", "'<tool_call>' is out of place or starts no valid call, at position 3"),
        ("<think>Hm", "the reasoning is not closed, at position 9, where the text ends"),
    ],
)
def test_other_text_is_refused_with_its_cause(text, message):
    with pytest.raises(ValueError, match=f"Tools.parse: .*{re.escape(message)}"):
        hermes().parse(text)


@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_is_cut_off_is_refused(style):
    tools = jk.Tools([{"name": "f", "parameters": SCHEMA}], style=style)
    text = written(style, jk.Reply("", "", [("f", {"n": 1, "s": "a"})])).removesuffix("<|call|>")
    for end in range(len("<|tool_call>"), len(text)):
        with pytest.raises(ValueError, match=r"Tools\.parse: .*, at position"):
            tools.parse(text[:end])


def test_parse_takes_keys_in_any_order_and_numbers_of_any_length():
    digits = "1" * 5000
    (found,) = hermes().parse(call(f'{{\n "s": "", "n": -{digits}}}')).calls
    assert found.arguments == {"s": "", "n": -(10**5000 // 9)}
