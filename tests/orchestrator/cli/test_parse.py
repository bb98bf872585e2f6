import json

import pytest
import typer
from typer.testing import CliRunner

from orchestrator.cli.parse import parse
from tests.support.dsml import CASES, CASES_FILE, block


def run(lines, *arguments):
    app = typer.Typer()
    app.command()(parse)
    result = CliRunner(charset="ascii").invoke(app, arguments, input=lines)
    return result, [json.loads(line) for line in result.stdout_bytes.split(b"\n")[:-1]]


@pytest.mark.parametrize("arguments", [(), ("--chunk", "3")])
def test_the_cases(arguments):
    result, readings = run(CASES_FILE.read_bytes(), *arguments)
    assert result.exit_code == 0
    for case, reading in zip(CASES, readings, strict=True):
        assert reading["outcome"] == case["expect"]["outcome"]
        assert reading == case["expect"] or reading["outcome"] == "malformed"
    assert b"line 68: malformed: unknown_tool" in result.stderr_bytes


def test_lines_as_they_are_really_saved():
    lines = '\ufeff{"output": "a\u2028b\x85港", "tools": null}\r\n\r\n{"output": "\\ud800"}'
    result, readings = run(lines.encode())
    assert result.exit_code == 0
    assert [reading["content"] for reading in readings] == ["a\u2028b\x85港", "\ud800"]


def test_a_value_of_megabytes():
    arguments = {"body": '<p class="x">港 | \\</p>\n' * 100_000}
    line = {"output": block([("f", arguments)]), "tools": [{"function": {"name": "f"}}]}
    _, [reading] = run(json.dumps(line).encode(), "--chunk", "1000")
    assert reading["calls"] == [{"name": "f", "arguments": arguments}]


def test_a_bad_line_is_named_and_the_rest_are_read():
    result, readings = run(b'{"output"\n\xff\n[]\n{"output": "", "tools": [{}]}\n{"output": "a"}\n')
    assert result.exit_code == 1
    causes = ["line 1: not JSON", "line 2: not JSON", "line 3: the record", "line 4: tools.0.function"]
    assert [
        reading["error"][: len(cause)] for reading, cause in zip(readings, causes, strict=False)
    ] == causes
    assert readings[4]["content"] == "a"
