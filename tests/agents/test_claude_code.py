import base64
import json
import re
from functools import partial

import pytest

from tests.support.scripted import call_block

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGPg0lgAAAESANNX1wmqAAAAAElFTkSuQmCC"


@pytest.fixture
def run(machine, documented):
    variables = dict(re.findall(r"^export (\w+)=(.*)", "".join(documented("sh")), re.MULTILINE))
    program = "@anthropic-ai/claude-code-linux-*/claude"
    return partial(machine.run, program, "--permission-mode", "acceptEdits", "-p", **variables)


@pytest.fixture
def claude(run, backend):
    """Runs one turn, in which the model gives these answers. Returns the prompts that they answered."""

    def turn(*arguments, answers):
        prompts = []

        def answer(prompt):
            if "<｜DSML｜" not in prompt:  # A side job, such as a title.
                return "</think>A title"
            prompts.append(prompt)
            return answers[len(prompts) - 1]

        backend.answer = answer
        output = run(*arguments)
        assert len(prompts) == len(answers)
        assert answers[-1].partition("</think>")[2] in output
        return prompts

    return turn


def test_a_session_outlives_an_image_and_shares_its_prefix_with_the_next(claude, machine, backend):
    chart, page = machine.project / "chart.png", machine.project / "game.html"
    chart.write_bytes(base64.b64decode(PIXEL))
    look = "Look first.</think>" + call_block("Read", file_path=chart)
    draft = "A 3x3 grid will do.</think>Here it is: <table></table>"
    first, second = claude("Make a page like chart.png", answers=[look, draft])
    write = "They mean the page.</think>" + call_block("Write", file_path=page, content="<table></table>")
    third, fourth = claude("-c", "to a file", answers=[write, "It is written.</think>Saved it."])

    assert second.startswith(first + look)
    assert "[Unsupported Image]" in second.removeprefix(first)
    assert third.startswith(second + draft)
    assert fourth.startswith(third + write)
    assert page.read_text() == "<table></table>"
    [session] = {request.session for request in backend.requests}
    assert session

    [other] = claude("Something else entirely", answers=["Hm.</think>Done."])
    assert other.partition("<｜User｜>")[0] == first.partition("<｜User｜>")[0]


def test_it_finds_a_tool_by_search(claude):
    search = "Find it.</think>" + call_block("ToolSearch", query="select:NotebookEdit")
    first, second = claude("Edit a notebook", answers=[search, "So.</think>Found."])
    assert '{"name": "NotebookEdit"' not in first
    assert '{"name": "NotebookEdit"' in second
    assert "<tool_result>NotebookEdit" in second


@pytest.mark.parametrize(("kind", "media_type"), [("image", "image/png"), ("document", "application/pdf")])
def test_a_session_outlives_a_refused_attachment(run, claude, kind, media_type):
    data = PIXEL if kind == "image" else base64.b64encode(b"%PDF-1.4\n").decode()
    attachment = {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
    message = {"role": "user", "content": [{"type": "text", "text": "See this."}, attachment]}
    streams = "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"
    output = run(*streams, stdin=json.dumps({"type": "user", "message": message}) + "\n", may_fail=True)
    assert "could not be processed" in output
    [prompt] = claude("-c", "Never mind.", answers=["Fine.</think>As you wish."])
    assert "See this." in prompt


def test_it_compacts_a_history_that_outgrows_the_context(run, backend):
    backend.say("Hm.</think>" + "word " * 3000, "Hm.</think>" + "word " * 300)
    run("One")
    run("-c", "Two")
    backend.length = len(backend.requests[-1].prompt) + 200
    assert "Hello." in run("-c", "Three")
    assert "Three" in backend.prompts[-1]
    assert "word " * 3000 not in backend.prompts[-1]
