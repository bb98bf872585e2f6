import json
import random

import pytest

from orchestrator.chat.events import CallArguments, Content, Malformed
from orchestrator.chat.tool_formats.recording import reading
from orchestrator.chat.tool_formats.registry import TOOL_FORMATS
from orchestrator.chat.tool_formats.tagged.arguments import Arguments
from tests.support.dsml import recording
from tests.support.tagged import (
    IN_TAGS,
    NAMES,
    TOOLS,
    WORDS,
    events_of,
    random_calls,
    random_text,
    read,
    written,
)

X, G = ("f", {"s": "x"}), ("g", {})
KIMI = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"

every_format = pytest.mark.parametrize("name", NAMES)
SIZES = pytest.mark.parametrize("rounds", [60, pytest.param(3_000, marks=pytest.mark.full)])


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "output", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"s": "x"}, "name": "f"}</tool_call>', [X]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"x\\"}"}</tool_call>', [X]),
        ("hermes", '<tool_call>{"name":"f","parameters":{"s":"x"}}<tool_call>{"name": "g"}\n', [X, G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": null}</tool_call></tool_call>', [G]),
        ("hermes", '<tool_call>{"arguments": null, "name": "g"}</tool_call>', [G]),
        ("llama3", '\n{"type": "function", "name": "f", "parameters": {"s": "x"}}', [X]),
        ("llama3", '<|python_tag|>{"name": "g"}\n{"name": "f", "arguments": {"s": "x"}};', [G, X]),
        ("kimi-k2", KIMI % (" functions.f:12 ", ' {"s": "x"} ') + KIMI % ("g", ""), [X, G]),
        ("glm", "<tool_call>f<arg_key>s</arg_key><arg_value>x</arg_value></tool_call>", [X]),
        ("glm", "<tool_call>g</tool_call>", [G]),
        ("qwen3-coder", "<function=f><parameter=s>x</parameter></function>\n</tool_call>", [X]),
        ("qwen3-coder", "<tool_call><function=f><parameter=s>\nx\n</parameter>\n</tool_call>", [X]),
        ("qwen3-coder", qwen("<parameter=s>\n</parameter>"), [("f", {"s": ""})]),
        (
            "qwen3-coder",
            qwen("<parameter=on>\nTrue\n</parameter><parameter=maybe>\nNone\n</parameter>"),
            [("f", {"on": True, "maybe": None})],
        ),
    ],
)
def test_mistakes_with_one_safe_reading(name, output, calls):
    assert read(name, output, TOOLS) == {"content": "", "reasoning": "", "calls": calls, "outcome": "ok"}


@pytest.mark.parametrize(
    ("name", "output", "kind"),
    [
        ("hermes", "a</tool_call>", "orphan_tag"),
        ("hermes", "<tool_call>\n</tool_call>", "empty_block"),
        ("hermes", "<tool_call>f(s='x')</tool_call>", "garbled"),
        ("hermes", '<tool_call>{"name": "f", "s": "x"}</tool_call>', "garbled"),
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}}</tool_call>', "garbled"),
        ("hermes", '<tool_call>{"name": "g", "name": "f"}</tool_call>', "duplicate_parameter"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": 1, "\\u0073": 2}}', "duplicate_parameter"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>', "invalid_json"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1,}}</tool_call>', "invalid_json"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "x"}</tool_call>', "invalid_json"),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', "invalid_json"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 200, "invalid_json"),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>', "unknown_tool"),
        ("llama3", '<|python_tag|>search.call(query="x")', "garbled"),
        ("llama3", '{"name": "f", "parameters": {"n": 1', "early_stop"),
        ("kimi-k2", "<|tool_calls_section_begin|><|tool_calls_section_end|>", "empty_block"),
        ("kimi-k2", "<|tool_calls_section_begin|>Hm" + KIMI % ("g:0", "{}"), "garbled"),
        ("glm", "<tool_call>f<arg_key>s</arg_key>x</tool_call>", "garbled"),
        ("glm", "<tool_call>f<arg_key>s</arg_key><arg_value>x</tool_call>", "early_stop"),
        ("glm", "<tool_call>f<tool_call>g</tool_call>", "unclosed_tag"),
        ("glm", "a<arg_key>", "orphan_tag"),
        ("qwen3-coder", qwen("<parameter=n>\nthree\n</parameter>"), "invalid_json"),
        ("qwen3-coder", qwen("<parameter=a>\n[1] 2\n</parameter>"), "garbled"),
        ("qwen3-coder", qwen("<parameter=s>\nx\n</parameter>" * 2), "duplicate_parameter"),
        ("qwen3-coder", '<tool_call>{"name": "g"}</tool_call>', "garbled"),
    ],
)
def test_answers_with_no_safe_reading(name, output, kind):
    result = read(name, output, TOOLS)
    assert (result["outcome"], result["calls"]) == (kind, [])


@every_format
def test_calls_are_held_to_the_request(name):
    def outcome(calls, **fields):
        result = read(name, written(name, calls), TOOLS, **fields)
        return result["outcome"], result["calls"]

    assert outcome([G, ("h", {})]) == ("unknown_tool", [G])
    assert outcome([G], tool_choice="none") == ("forbidden_call", [])
    assert outcome([G], tool_choice={"function": {"name": "f"}}) == ("forbidden_call", [])
    assert outcome([G, X], parallel_tool_calls=False) == ("forbidden_call", [G])
    assert read(name, "No.", TOOLS, tool_choice="required")["outcome"] == "missing_call"


@every_format
def test_reasoning_and_the_calls_in_it(name):
    call = written(name, [X], "a")
    thought = {"content": "", "reasoning": "a", "calls": [X], "outcome": "ok"}
    assert read(name, f"\n<think>\na</think>\n\n{written(name, [X])}", TOOLS) == thought
    assert read(name, call, TOOLS, thinking=True) == thought
    assert read(name, call + "\n</think>\n", TOOLS, thinking=True) == thought
    for more in ("No.", "</think>No.", "</think>" + written(name, [G])):
        result = read(name, call + more, TOOLS, thinking=True)
        assert (result["outcome"], result["calls"]) == ("draft_call", [])


@every_format
@pytest.mark.parametrize(
    "text",
    ['{"name": "Oban", "port": true}', '{"name": "f"}', "\n\n<a></function></parameter> <tool", "a\n\n", "{"],
)
def test_text_that_resembles_markup_is_content(name, text):
    assert read(name, text, TOOLS) == {"content": text, "reasoning": "", "calls": [], "outcome": "ok"}


def test_bare_json_is_a_call_only_at_the_start_of_an_answer_that_has_tools():
    call = written("llama3", [X])
    assert read("llama3", call, {})["content"] == call
    assert read("llama3", f"Send:\n{call}", TOOLS)["content"] == f"Send:\n{call}"


@every_format
def test_a_value_may_quote_the_formats_own_tags(name):
    tags = TOOL_FORMATS[name].markers
    calls = [("f", {"s": " and ".join(tags) + "\n", "a": ["".join(tags), written(name, [X])]})]
    assert read(name, written(name, calls), TOOLS)["calls"] == calls


@pytest.mark.parametrize("name", IN_TAGS)
def test_the_schema_tells_a_string_from_json(name):
    schema = {
        "properties": {
            "s": {"$ref": "#/$defs/s"},
            "any": {},
            "either": {"anyOf": [{"type": "string"}, {"type": "array"}]},
            "maybe": {"type": "string", "nullable": True},
        },
        "additionalProperties": {"type": "number"},
        "$defs": {"s": {"type": "string"}},
    }
    for arguments in (
        {"s": "007", "any": "12", "either": ["a"], "maybe": None, "other": 1.5},
        {"s": " [1]\n", "either": "[draft]", "maybe": "12"},
    ):
        assert read(name, written(name, [("t", arguments)]), {"t": schema})["calls"] == [("t", arguments)]


@every_format
def test_an_answer_cut_anywhere_leaks_nothing_and_invents_no_call(name):
    calls = [("f", {"s": "x", "n": 12, "a": [1]}), G]
    output = written(name, calls, "Hi")
    for end in range(len(output)):
        for finish in ("stop", "length"):
            result = read(name, output[:end], TOOLS, engine_finish=finish)
            assert result["calls"] == calls[: len(result["calls"])]
        if end > len("Hi\n\n<t") and not result["calls"]:
            assert (result["content"], result["outcome"]) == ("Hi", "truncated")


@every_format
@pytest.mark.parametrize("parameter", ["s", "maybe", "a"])
def test_text_and_long_strings_go_out_as_they_arrive(name, parameter):
    parser = recording("", TOOLS).parser(TOOL_FORMATS[name])
    assert parser.feed("Hi") == [Content("Hi")]
    value = "long " * 30 + "@"
    opening = written(name, [("f", {parameter: [value] if parameter == "a" else value})], ".")
    parser.feed(opening.partition("@")[0])
    for token in ["word", " <b>", "é"] * 10:
        assert parser.feed(token) == [CallArguments(token)]


@every_format
@pytest.mark.parametrize(
    "unit", ["<", "\n", " ", "<tool_cal", "</parameter> ", "</arg_value\n", '{"name": "']
)
def test_runs_of_near_markup_are_never_read_again(name, unit):
    inside = written(name, [("f", {"s": "@"})]).partition("@")[0]
    for opening, chunk in ("", unit), (inside, unit if name in IN_TAGS else json.dumps(unit)[1:-1]):
        parser = recording("", TOOLS).parser(TOOL_FORMATS[name])
        parser.feed(opening)
        sent = sum(len(event.text) for _ in range(200) for event in parser.feed(chunk))
        assert sent >= 200 * len(chunk) - 64


def test_a_bug_in_the_parser_is_a_malformed_answer(monkeypatch):
    monkeypatch.setattr(Arguments, "close", lambda self: 1 / 0)
    events = list(recording("", TOOLS).events([written("glm", [X]), "more"], TOOL_FORMATS["glm"]))
    assert events[-1] == Malformed("internal", in_call=True)


def random_answer(rng, name):
    calls = random_calls(rng)
    reasoning, content = random_text(rng), rng.choice(["", f"a{random_text(rng)}."])
    expect = {"content": content, "reasoning": f"a{reasoning}", "outcome": "ok"}
    expect["calls"] = [{"name": tool, "arguments": values} for tool, values in calls]
    return f"a{reasoning}</think>\n\n{written(name, calls, content)}", expect


def pieces(rng, text):
    at = 0
    while at < len(text):
        size = rng.choice([1, 1, 2, 3, 5, 8, 40])
        yield text[at : at + size]
        at += size


@SIZES
@every_format
def test_random_calls_survive_being_written_and_read(name, rounds):
    for seed in range(rounds):
        rng = random.Random(seed)
        output, expect = random_answer(rng, name)
        assert reading(events_of(name, pieces(rng, output), TOOLS, thinking=True)) == expect, output


@SIZES
@every_format
def test_mutated_output_never_leaks_and_never_depends_on_chunking(name, rounds):
    scraps = [*WORDS, " " * 40, *TOOL_FORMATS[name].markers * 2]
    for seed in range(rounds * 3):
        rng = random.Random(seed)
        text = random_answer(rng, name)[0]
        for _ in range(rng.randint(1, 4)):
            at, source = rng.randint(0, len(text)), rng.randint(0, len(text))
            scrap = rng.choice(["", "".join(rng.choices(scraps, k=2)), text[source : source + 30]])
            text = text[:at] + scrap + text[at + rng.choice([0, 0, 1, 3, 30, 300]) :]
        fields = {"thinking": rng.random() < 0.8, "engine_finish": rng.choice(["stop", "length"])}
        whole = events_of(name, [text], TOOLS, **fields)
        assert events_of(name, pieces(rng, text), TOOLS, **fields) == whole, text
