import pytest

from tests.support.scripted import Pause, broken_call, call_block


@pytest.fixture
def codex(machine, documented):
    (machine.home / ".codex").mkdir()
    (machine.home / ".codex" / "config.toml").write_text(*documented("toml"))
    options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
    return lambda *arguments: machine.run(".bin/codex", "exec", *options, *arguments)


def test_the_second_turn_remembers_the_first_and_writes_the_file(codex, backend, machine):
    draft = "A 3x3 grid will do.</think>Here it is: <table></table>"
    write = "They mean the page.</think>" + call_block(
        "exec_command", cmd="echo '<table></table>' > game.html"
    )
    backend.say(draft, write, "It is written.</think>Saved it.")
    codex("Make a tic-tac-toe page")
    assert "Saved it." in codex("resume", "--last", "to a file")

    first, second, third = backend.prompts
    assert "[Tools that are not available here: web_search]" in first
    assert second.startswith(first + draft)
    assert third.startswith(second + write)
    assert (machine.project / "game.html").read_text() == "<table></table>\n", third[-600:]


def test_it_carries_on_after_malformed_turns_and_runs_a_namespaced_tool(codex, backend, machine):
    backend.say(
        "Write it.</think>" + broken_call("exec_command", cmd="touch cut.html"),
        ["Once more.", Pause(0.05), "</think></｜DSML｜invoke>"],
        goal := "Set a goal.</think>" + call_block("goals__create_goal", objective="Win at tic-tac-toe"),
        "It is set.</think>All done.",
    )
    assert "All done." in codex("Save a page")

    first, after_broken_call, after_error, last = backend.prompts[:4]
    assert "<tool_result>" in after_broken_call.removeprefix(first)
    assert last.startswith(after_error + goal)
    assert "Win at tic-tac-toe" in last.removeprefix(after_error + goal)
    assert not (machine.project / "cut.html").exists()
