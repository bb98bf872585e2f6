import pytest

from tests.support.scripted import Pause, broken_call, call_block

OFFLINE = {
    f"OPENCODE_DISABLE_{name}": "1"
    for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
}
PAGE = (
    '<!DOCTYPE html>\n<title>Tic-tac-toe ✕◯</title>\n<script>\n  if (a < b && c) alert("X\\n");\n</script>\n'
)


@pytest.fixture
def opencode(machine, documented, backend):
    """Runs one turn, in which the model gives these answers. Returns the prompts that they answered."""
    (machine.project / "opencode.json").write_text(*documented("json"))

    def turn(*arguments, answers):
        prompts = []

        def answer(prompt):
            if "<｜DSML｜" not in prompt:  # The request for a session's title has no tools.
                return "</think>A title"
            prompts.append(prompt)
            return answers[len(prompts) - 1]

        backend.answer = answer
        machine.run(
            "opencode-linux-*/bin/opencode", "run", "--pure", "--format", "json", *arguments, **OFFLINE
        )
        assert len(prompts) == len(answers)
        return prompts

    return turn


def test_the_second_turn_remembers_the_first_and_writes_the_file(opencode, machine):
    draft = f"A 3x3 grid will do.</think>Here it is:\n\n{PAGE}Enjoy."
    [first] = opencode("Make a tic-tac-toe page", answers=[draft])

    file = machine.project / "game.html"
    write = "They mean the page above.</think>" + call_block("write", filePath=file, content=PAGE)
    second, third = opencode("-c", "to a file", answers=[write, "It is written.</think>Saved."])

    assert "Make a tic-tac-toe page" in first
    assert second.startswith(first + draft)
    assert "to a file" in second.removeprefix(first + draft)
    assert third.startswith(second + write)
    assert file.read_text() == PAGE


def test_it_carries_on_after_malformed_turns(opencode, machine):
    cut, whole = machine.project / "cut.html", machine.project / "whole.html"
    answers = [
        "Write it.</think>" + broken_call("write", filePath=cut, content=PAGE),
        ["Once more.", Pause(0.05), "</think></｜DSML｜invoke>"],
        "With care.</think>" + call_block("write", filePath=whole, content=PAGE),
        "It is written.</think>Saved.",
    ]
    first, after_broken_call, after_error, _ = opencode("Save a page", answers=answers)

    assert "<tool_result>" in after_broken_call.removeprefix(first)
    assert after_error.startswith(after_broken_call)
    assert not cut.exists()
    assert whole.read_text() == PAGE
