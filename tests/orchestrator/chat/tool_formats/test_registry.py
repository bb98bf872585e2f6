import json

import pytest
from typer.testing import CliRunner

from orchestrator.chat.tool_formats.registry import TOOL_FORMATS, choose_tool_format, no_tool_format
from orchestrator.cli.main import app
from orchestrator.config.errors import ConfigError
from tests.support.dsml import block
from tests.support.grammars import request
from tests.support.tagged import NAMES, TEMPLATES, TOOLS, model, read, template_source, written, written_by


@pytest.mark.parametrize(("template", "name"), TEMPLATES.items())
def test_a_real_template_gets_the_format_that_reads_and_admits_its_calls(template, name):
    chosen = choose_tool_format("auto", template_source(template))
    assert chosen.name == name
    output, calls = written_by(template)
    assert read(name, output, TOOLS) == {"content": "", "reasoning": "", "calls": calls, "outcome": "ok"}
    for strict in (False, True):
        assert model(name, "added").admits(request(TOOLS, strict=strict), output, chosen), output


def test_a_name_overrides_the_template_and_every_refusal_lists_the_names():
    unknown = "<tool_call><invoke name={{ call.name }}>"
    assert choose_tool_format("auto", unknown) is None
    assert choose_tool_format("glm", unknown) is TOOL_FORMATS["glm"]
    assert choose_tool_format("glm", '<tool_call>{"arguments"') is TOOL_FORMATS["glm"]
    with pytest.raises(ConfigError) as mistyped:
        choose_tool_format("qwen", unknown)
    for message in (mistyped.value, no_tool_format()):
        assert all(name in str(message) for name in TOOL_FORMATS)


def parse(output, *flags):
    line = json.dumps({"output": output, "tools": [{"function": {"name": "g"}}]})
    return CliRunner().invoke(app, ["parse", *flags], input=line)


@pytest.mark.parametrize("name", ["dsml", *NAMES])
def test_parse_takes_a_format_and_defaults_to_dsml(name):
    calls = [("g", {"s": "<tool_call>x"})]
    output = block(calls) if name == "dsml" else written(name, calls)
    for flags in (["--tool-format", name, "--chunk", "3"], ["--tool-format", "auto"], []):
        expected = [{"name": "g", "arguments": calls[0][1]}] if flags or name == "dsml" else []
        assert json.loads(parse(output, *flags).stdout)["calls"] == expected


def test_parse_refuses_an_unknown_format():
    result = parse("", "--tool-format", "qwen")
    assert result.exit_code == 2 and "qwen3-coder" in result.output
