"""Quoted think tags, values of the wrong type and swallowed parameters, in each format that can have them."""

import json

import pytest

from orchestrator.chat.conversation import ResponseFormat
from orchestrator.chat.tool_formats.dsml.dialects import MARKER, V4
from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from tests.support.dsml import block
from tests.support.grammars import request, shape, small, string
from tests.support.tagged import IN_TAGS, NAMES, model, read, written

every_format = pytest.mark.parametrize("name", ["dsml", *NAMES])
INTEGER = {"type": "integer"}
NOTE = {"note": shape(title=string(), body=string(), optional={"tag": string()})}
QUOTING = [
    "The model ends its notes with `</think>`, and opens them with `<think>`.",
    "```\n<think>\nHm\n</think>\n```",
]


def answer(name, calls, content=""):
    return content + block(calls) if name == "dsml" else written(name, calls, content)


@every_format
@pytest.mark.parametrize("text", QUOTING)
def test_think_tags_that_an_answer_quotes_stay(name, text):
    expected = {"content": text, "reasoning": "Tags.", "calls": [], "outcome": "ok"}
    assert read(name, f"Tags.</think>{text}", {}, thinking=True) == expected
    assert read(name, f"Tags.</think></think>{text}", {}, thinking=True) == expected
    assert read(name, f"</think>{text}", {}) == expected | {"reasoning": ""}
    assert read(name, f"\n</think>{text}", {})["content"].lstrip() == text


@every_format
@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])
def test_the_grammar_lets_an_answer_quote_think_tags(name, tokens):
    def admits(text, **fields):
        writer = small(tokens) if name == "dsml" else model(name, "added" if tokens else "text")
        return writer.admits(
            request({"g": {}}, thinking=True, **fields), f"Hm</think>{text}", TOOL_FORMATS[name]
        )

    for text in QUOTING:
        assert admits(text)
        assert admits(answer(name, [("g", {})], text))
        assert admits(json.dumps({"a": text}), response_format=ResponseFormat())
    assert not admits("\n</think>Hi")
    assert not admits("<think>Hi")


@every_format
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "3", 3),
        ({"type": "array", "items": string()}, '["Oban", "Mull"]', ["Oban", "Mull"]),
        ({"$ref": "#/$defs/place"}, ' {"n": 1}\n', {"n": 1}),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, "null", None),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "number"}]}, "2.5", 2.5),
        ({"enum": [1, 2]}, "2", 2),
        (INTEGER, "2.5", "2.5"),
        (INTEGER, "[3]", "[3]"),
        (INTEGER, "three", "three"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["integer", "string"]}, "3", "3"),
        ({"anyOf": [INTEGER, {}]}, "3", "3"),
        ({}, "3", "3"),
    ],
)
def test_a_string_takes_the_type_that_the_schema_demands(name, schema, text, value):
    tools = {"plan": shape(v=schema) | {"$defs": {"place": shape(n=INTEGER)}}}
    if name in IN_TAGS:  # There, only quotes can say that a value is a string.
        if schema.get("type") == ["integer", "string"] or schema in ({}, {"anyOf": [INTEGER, {}]}):
            value = json.dumps(text)
        text = json.dumps(text)
    result = read(name, answer(name, [("plan", {"v": text})]), tools)
    assert (result["outcome"], result["calls"]) == ("ok", [("plan", {"v": value})])


def dsml_tags(marker):
    return V4.parameter_open("%s", string=True).replace(MARKER, marker), V4.parameter_close.replace(
        MARKER, marker
    )


TAGS = [
    *(("dsml", *dsml_tags(marker)) for marker in ("｜｜DSML｜｜", "|DSML|", "")),
    ("dsml", '<|DSML| parameter string="true" name="%s">', "</|DSML| parameter>"),
    ("qwen3-coder", "<parameter=%s>\n", "</ parameter>"),
    ("qwen3-coder", '<parameter name="%s">\n', "</ parameter>"),
    ("glm", "<arg_key>%s</arg_key><arg_value>", "</ arg_value>"),
]


@pytest.mark.parametrize(("name", "opening", "closing"), TAGS)
def test_a_swallowed_parameter_is_a_malformed_answer(name, opening, closing):
    for arguments in (
        {"title": f"log\n{opening % 'body'}calm sea"},
        {"title": f"log{closing}{opening % 'body'}calm{closing}{opening % 'tag'}sea"},
        {"body": "calm", "title": f"log\n{opening % 'tag'}sea"},
    ):
        result = read(name, answer(name, [("note", arguments)]), NOTE)
        assert (result["outcome"], result["calls"]) == ("unclosed_tag", []), arguments


@pytest.mark.parametrize(("name", "opening", "closing"), TAGS)
def test_a_value_that_only_quotes_a_parameter_stays_text(name, opening, closing):
    for title in (
        f"log\n{opening % 'body'}calm",
        f"log\n{opening % 'other'}calm",
        f"log\n{opening % 'tag'}calm{closing}.",
    ):
        calls = [("note", {"title": title, "body": "sea"})]
        assert read(name, answer(name, calls), NOTE)["calls"] == calls


@pytest.mark.parametrize(("name", "close"), [("qwen3-coder", "</parameter>"), ("glm", "</arg_value>")])
def test_a_swallowed_call_is_a_malformed_answer(name, close):
    output = written(name, [("g", {"s": "x"}), ("g", {"s": "y"})]).replace(close, "", 1)
    result = read(name, output, {"g": {}})
    assert (result["outcome"], result["calls"]) == ("unclosed_tag", [])


@pytest.mark.parametrize("name", ["dsml", *IN_TAGS])
@pytest.mark.parametrize("line", ['<parameter name="tag" value="30"/>', '<parameter name="tag"/>'])
def test_a_file_of_xml_may_name_an_optional_parameter(name, line):
    calls = [("note", {"title": "testng.xml", "body": f"<suite>\n  {line}\n</suite>"})]
    assert read(name, answer(name, calls), NOTE)["calls"] == calls


@pytest.mark.parametrize("flag", [' string="false"', ""])
@pytest.mark.parametrize(("schema", "value"), [(INTEGER, 3), ({"type": "boolean"}, "3")])
def test_a_quoted_dsml_value_takes_the_type_that_the_schema_demands(flag, schema, value):
    output = block([("plan", {"v": '"3"'})]).replace(' string="true"', flag)
    assert read("dsml", output, {"plan": shape(v=schema)})["calls"] == [("plan", {"v": value})]
