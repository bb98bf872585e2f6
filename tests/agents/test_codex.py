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


def test_under_an_alias_it_patches_a_file_and_searches_for_tools(codex, backend, machine):
    patch = '*** Begin Patch\n*** Add File: log.txt\n+Left "Oban" at six.\n*** End Patch\n'
    answers = [
        "Patch it.</think>" + call_block("apply_patch", input=patch),
        "Now a goal.</think>" + call_block("tool_search", query="create goal"),
        "Found.</think>" + call_block("goals__get_goal"),
        "That is all.</think>All done.",
    ]
    backend.say(*answers)
    assert "All done." in codex("--model", "gpt-5.5", "Start a log")

    first, second, third, last = backend.prompts
    assert (machine.project / "log.txt").read_text() == 'Left "Oban" at six.\n'
    assert second.startswith(first + answers[0])
    assert ['{"name": "goals__get_goal"' in prompt for prompt in (second, third)] == [False, True]
    assert answers[1] in third
    assert '"goal":null' in last.removeprefix(third)


@pytest.mark.full
def test_its_default_model_declares_its_tools_in_the_history(codex, backend, machine):
    config = machine.home / ".codex" / "config.toml"
    config.write_text(config.read_text().replace('model = "deepseek-v4-flash"', ""))
    run = "Compute.</think>" + call_block("functions__exec", input="text(6 * 7 + 1000)")
    backend.say(run, "So.</think>All done.")
    assert "All done." in codex("Compute it")

    first, second = backend.prompts
    assert second.startswith(first + run)
    assert "1042" in second.removeprefix(first + run)
