import json
import random
import re

import pytest

from orchestrator.chat.events import CallArguments, CallEnd, Malformed
from orchestrator.chat.tool_formats.dsml import chunk_cache
from orchestrator.chat.tool_formats.dsml.arguments import ENVELOPES, ArgumentsWriter
from orchestrator.chat.tool_formats.dsml.dialects import MARKER, V4
from orchestrator.chat.tool_formats.dsml.parser import DsmlParser
from orchestrator.chat.tool_formats.dsml.states import TRANSITIONS
from orchestrator.chat.tool_formats.dsml.tags import MAX_TAG
from orchestrator.chat.tool_formats.recording import Recording, reading
from tests.support.dsml import CASES, DIALECTS, block, checked, recording

TYPES = {"s": "string", "n": "integer", "a": "array", "maybe": ["string", "null"]}
TOOLS = {
    "f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}, "required": ["s"]},
    "g": {"properties": {"s": {"$ref": "#/$defs/s"}}, "$defs": {"s": {"anyOf": [{"enum": ["1"]}]}}},
}
X = [("f", {"s": "x"})]


def spelled(text):
    """Expands a shorthand: [f] and [/] are an invoke's tags, (s true) and (/) a parameter's, § the marker."""
    text = re.sub(r"\((\w+) (true|false)\)", r'<§parameter name="\1" string="\2">', text)
    text = re.sub(r"\((\w+)\)", r'<§parameter name="\1">', text).replace("(/)", "</§parameter>")
    text = re.sub(r"\[([fg])\]", r'<§invoke name="\1">', text).replace("[/]", "</§invoke>")
    return text.replace("§", MARKER)


def events_of(output, **fields):
    record = recording(spelled(output), TOOLS, **fields)
    events = checked(record.events([record.output]))
    assert checked(record.events(record.output)) == events
    return events


def pieces(rng, text):
    at = 0
    while at < len(text):
        size = rng.choice([1, 1, 2, 3, 5, 8, 40])
        yield text[at : at + size]
        at += size


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("(s true)</|DSML|parameter><｜§｜x>(/)", {"s": "</|DSML|parameter><｜｜DSML｜｜x>"}),
        ('<|DSML|parameter name="s" string="true">(/)|</|DSML|parameter>', {"s": V4.parameter_close + "|"}),
        ("<§parameter  string=True name='a>b' >x(/)", {"a>b": "x"}),
        ('(a false)["(/)"](/)', {"a": [V4.parameter_close]}),
        ("(n false) -5\n(/)", {"n": -5}),
        ('(s false)"x"(/)', {"s": "x"}),
        ("(s false)[draft] NaN(/)", {"s": "[draft] NaN"}),
        (
            "(s) 007(/)(a)[1](/)(maybe)7(/)(other)a b(/)",
            {"s": " 007", "a": [1], "maybe": "7", "other": "a b"},
        ),
        ('(input true) {"s": "\\ud800"}(/)', {"s": "\ud800"}),
        ('(arguments){"s": "x"}(/)', {"s": "x"}),
        ('{"arguments": {"input": "{\\"s\\": \\"x\\"}"}}', {"s": "x"}),
        ("(arguments false){}(/)(s true)x(/)", {"arguments": {}, "s": "x"}),
        ("(input true)text(/)", {"input": "text"}),
        ("{ }", {}),
    ],
)
def test_arguments_with_one_safe_reading(body, arguments):
    result = reading(events_of(f"[f]{body}[/]"))
    assert (result["calls"], result["outcome"]) == ([{"name": "f", "arguments": arguments}], "ok")


@pytest.mark.parametrize(
    ("output", "thinking", "reasoning", "content", "calls"),
    [
        ("a\n" + block(X), False, "", "a\n", 1),
        ("a" + block(X) + "\n\nb", False, "", "a\n\nb", 1),
        ("a\r\n\r\n  [g][/]", False, "", "a", 1),
        ("[f](s true)x(/)[g](s)1(/)[/]", False, "", "", 2),
        ("a" + block(X) + "\n</think>\n", True, "a", "", 1),
        ("<think>a<think>b</think>c <think>d <thin", True, "ab", "c <think>d <thin", 0),
        ("a</think><think>b</think>c", True, "ab", "c", 0),
        ("<thi<think>nk>[g][/]<think>a", False, "", "<thi<think>nk><think>a", 1),
        ('[f](arguments false){"s": "x"}(/)[g][/]', False, "", "", 2),
        ("<think>a</think>b", False, "a", "b", 0),
        ("｜DS<think>ML｜ </th<think>ink>", True, "｜DS ML｜ </th ink>", "", 0),
        ("|DS[g][/]ML|", False, "", "|DS ML|", 1),
        ("| DSML | <DSML> a || b <|", False, "", "| DSML | <DSML> a || b <|", 0),
    ],
)
def test_answers_with_one_safe_reading(output, thinking, reasoning, content, calls):
    result = reading(events_of(output, thinking=thinking))
    result["calls"] = len(result["calls"])
    assert result == {"reasoning": reasoning, "content": content, "calls": calls, "outcome": "ok"}


@pytest.mark.parametrize(
    ("output", "fields", "kind"),
    [
        ("[f](n false)1e999(/)[/]", {}, "invalid_json"),
        ("[f](a false)[-Infinity](/)[/]", {}, "invalid_json"),
        ('[f](n false)1, "s": 2(/)[/]', {}, "invalid_json"),
        ("[f](a false)[1]}(/)[/]", {}, "garbled"),
        ("[f](a false)" + "[" * 200 + "]" * 200 + "(/)[/]", {}, "invalid_json"),
        ("[f](s false)x[/]", {}, "unclosed_tag"),
        ("[f](maybe)null(/)[/]", {}, "ambiguous_value"),
        ('[f]{"s": 1, "\\u0073": 2}[/]', {}, "duplicate_parameter"),
        ('[f](input true){"s": "x(/)[/]', {}, "invalid_json"),
        ('[f]{"s": "x"}(n false)1(/)[/]', {}, "garbled"),
        ('[f]{"s": "x"}', {}, "early_stop"),
        ("[f](n false)1(/)[g][/]", {}, "unclosed_tag"),
        ("[f](s true)a § b(/)[/]", {}, "garbled"),
        ("a <｜DS", {}, "early_stop"),
        ("a\n\n<｜", {"engine_finish": "length"}, "truncated"),
        ('<｜DSMLinvoke name="g">', {}, "garbled"),
        ("[g][/]", {"thinking": True, "engine_finish": "length"}, "truncated"),
        ("I could" + block(X) + "</think>It is at six.", {"thinking": True}, "draft_call"),
        ("[f](input true)text(/)[g][/]", {}, "unclosed_tag"),
        ("[g][/]</think>[g][/]", {"thinking": True}, "draft_call"),
        ("[g][/]", {"tool_choice": {"function": {"name": "f"}}}, "forbidden_call"),
        ("No.", {"tool_choice": "required"}, "missing_call"),
    ],
)
def test_answers_with_no_safe_reading(output, fields, kind):
    events = events_of(output, **fields)
    assert events[-1].kind == kind
    assert CallEnd() not in events


def test_a_second_call_is_refused_unless_calls_may_be_parallel():
    events = events_of("[g][/][g][/]", parallel_tool_calls=False)
    assert events[-2:] == [CallEnd(), Malformed("forbidden_call", in_call=False)]


def test_a_bug_in_the_parser_is_a_malformed_answer(monkeypatch):
    monkeypatch.setattr(ArgumentsWriter, "close", lambda self: 1 / 0)
    events = list(recording("", TOOLS).events(block(X) + "more"))
    assert events[-1] == Malformed("internal", in_call=True)
    assert reading(events) == {"content": "", "reasoning": "", "calls": [], "outcome": "malformed"}


@pytest.mark.parametrize("opening", ["[f](s true)", "[f](s)", '[f](a false)["', '[f]{"s": "'])
def test_a_long_string_goes_out_as_it_arrives(opening):
    parser = recording("", TOOLS).parser()
    parser.feed(spelled(opening) + "a")
    for token in ["word", " <b>", "é"] * 100:
        assert parser.feed(token) == [CallArguments(token)]


@pytest.mark.parametrize("opening", ["", "[f](s true)", '[f](a false)["'])
@pytest.mark.parametrize("unit", ["<", "|", "<｜DS", " ", "</thin", "\r\n"])
def test_runs_of_near_markup_are_not_held_back(opening, unit):
    unit = json.dumps(unit)[1:-1] if opening.endswith('"') else unit
    parser = recording("", TOOLS).parser()
    parser.feed(spelled(opening))
    sent = sum(len(event.text) for _ in range(500) for event in parser.feed(unit))
    assert sent >= 500 * len(unit) - 24


def test_an_endless_name_ends_the_answer():
    parser = recording("", TOOLS).parser()
    events = [event for char in f'<{MARKER}invoke name="' + "a" * MAX_TAG for event in parser.feed(char)]
    assert events == [Malformed("garbled", in_call=False)]


WORDS = [
    *'<>/|｜"\\\n\r\t\0 {}[]a港🌙',
    "\n\n",
    "</",
    "DS",
    "ML",
    "word",
    "</parameter>",
    "</thin",
    "true",
    "-5",
]


def random_text(rng, *extra):
    text = "".join(rng.choices([*WORDS, *extra], k=rng.randrange(12)))
    return text if extra or "DSML" not in text else ""


def random_value(rng, depth=0):
    kind = rng.randrange(3 if depth > 2 else 5)
    if kind < 2:
        return random_text(rng, "</think>", "</|DSML|parameter>").replace(MARKER, "")
    if kind == 2:
        return rng.choice([None, True, -5, 2**70, 1e-7, 0.5])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 3 else {random_text(rng): item for item in items}


def random_answer(rng):
    calls = [
        (
            rng.choice("fg"),
            {name: random_value(rng) for name in rng.sample([*TYPES, "a b>"], rng.randrange(4))},
        )
        for _ in range(rng.randint(1, 3))
    ]
    for _, arguments in calls:  # A string that is JSON of the declared type would be read as that.
        arguments |= {name: "~" + arguments[name] for name in "na" if isinstance(arguments.get(name), str)}
    reasoning, content = random_text(rng), random_text(rng)
    markup = block(calls, rng.choice(list(DIALECTS.values())), json_body=rng.random() < 0.3)
    calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
    expect = {"content": content, "reasoning": reasoning, "calls": calls, "outcome": "ok"}
    return recording(f"{reasoning}</think>{content}{markup}", TOOLS, thinking=True), expect


SIZES = pytest.mark.parametrize("rounds", [500, pytest.param(5_000, marks=pytest.mark.full)])


@SIZES
def test_random_calls_survive_being_written_and_read(rounds):
    for seed in range(rounds):
        rng = random.Random(seed)
        record, expect = random_answer(rng)
        assert reading(checked(record.events(pieces(rng, record.output)))) == expect, seed


@SIZES
def test_mutated_output_never_leaks_and_never_depends_on_chunking(rounds):
    scraps = [*WORDS, MARKER, "|DSML|", "DSML", "</think>", "<think>", V4.invoke_close, V4.parameter_close]
    for seed in range(rounds * 3):
        rng = random.Random(seed)
        record = Recording(**rng.choice(CASES)) if seed % 2 else random_answer(rng)[0]
        text = record.output
        for _ in range(rng.randint(1, 4)):
            at, source = rng.randint(0, len(text)), rng.randint(0, len(text))
            scrap = rng.choice(
                ["", "".join(rng.choices(scraps, k=rng.randint(1, 3))), text[source : source + 30]]
            )
            text = text[:at] + scrap + text[at + rng.choice([0, 0, 1, 3, 30, 300]) :]
        record.engine_finish = rng.choice(["stop", "length"])
        assert checked(record.events(pieces(rng, text))) == checked(record.events([text])), seed


def careless_answer(rng):
    """Calls written with any mix of the mistakes that have one safe reading."""
    dialect, thinking = rng.choice(list(DIALECTS.values())), rng.random() < 0.5
    calls = [{"s": rng.choice(["Port Ellen", "a <b>\n", "港"]), "n": -5} for _ in range(rng.randint(1, 3))]
    lines = rng.choice([[], [dialect.calls_open], [dialect.calls_open] * 2, [f"<{MARKER}toolcall>"]])
    closed = rng.random() < 0.7
    for arguments in calls:
        text, envelope = json.dumps(arguments), rng.choice(ENVELOPES)
        flags = rng.choice(["", " true", " false"]), rng.choice(["", " false"])
        parameters = f"(s{flags[0]}){arguments['s']}(/)(n{flags[1]})-5(/)"
        body = rng.choice([parameters, parameters, text, f"({envelope}{flags[0]}){text}(/)"])
        lines += [dialect.invoke_open("f"), spelled(body).replace("parameter", dialect.parameter)]
        lines += [dialect.invoke_close] * (rng.random() < 0.7 or (arguments is calls[-1] and not closed))
    markup = rng.choice(["", "\n", "\r\n  "]).join(lines + [dialect.calls_close] * closed)
    markup = markup.replace(MARKER, rng.choice([MARKER, "|DSML|", "｜｜DSML｜｜", "||DSML||"]))
    ending = rng.choice(["", "</think>", "</think></think>", "</think>b"] if thinking else [""])
    output = "a" + ending + rng.choice(["", "\n\n"]) + markup + rng.choice(["", "\n", "\n</think>"])
    said = ending[len("</think>") :].removeprefix("</think>")
    return recording(output, TOOLS, thinking=thinking), {
        "content": said if thinking else "a",
        "reasoning": "a" if thinking else "",
        "calls": [{"name": "f", "arguments": arguments} for arguments in calls],
        "outcome": "ok",
    }


@SIZES
def test_mistakes_are_recovered_in_any_combination(rounds):
    for seed in range(rounds):
        rng = random.Random(seed)
        record, expect = careless_answer(rng)
        assert reading(checked(record.events(pieces(rng, record.output)))) == expect, record.output


def test_the_chunk_cache_is_bounded_and_clearing_it_changes_nothing(monkeypatch):
    monkeypatch.setattr(chunk_cache, "MAX_EFFECTS", 10)
    chunks = [f"{n} " for n in range(100)] * 2
    assert reading(recording("", {}).events(chunks))["content"] == "".join(chunks)
    assert sum(map(len, chunk_cache.CHUNK_CACHE._tables.values())) <= 10


def test_the_positions_in_the_chunk_cache_are_bounded(monkeypatch):
    monkeypatch.setattr(chunk_cache, "MAX_POSITIONS", 10)
    chunks = [part for n in range(256) for part in ("\n", f"{n:08b}".translate({48: " ", 49: "\t"}), "a")]
    assert reading(recording("", {}).events(chunks))["content"] == "".join(chunks)
    assert len(chunk_cache.CHUNK_CACHE._tables) <= 10


def test_every_transition_in_the_table_is_taken(monkeypatch):
    taken, enter = set(), DsmlParser._enter
    monkeypatch.setattr(
        DsmlParser, "_enter", lambda self, to: (taken.add((self._state, to)), enter(self, to))
    )
    events_of('a</think>[f](s true)x(/)(n)1(/)(a)[](/)[/][f]{"s": "x"}[/]b', thinking=True)
    assert taken == {(state, to) for state, targets in TRANSITIONS.items() for to in targets}


def test_64_interleaved_streams_never_mix():
    rng = random.Random(0)
    answers = [random_answer(rng) for _ in range(64)]
    streams = [(record.parser(), pieces(rng, record.output), []) for record, _ in answers]
    running = list(streams)
    while running:
        parser, chunks, events = stream = rng.choice(running)
        if (chunk := next(chunks, None)) is None:
            events += parser.finish(truncated=False)
            running.remove(stream)
        else:
            events += parser.feed(chunk)
    assert [reading(events) for _, _, events in streams] == [expect for _, expect in answers]
