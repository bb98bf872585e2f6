import re
import tomllib

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.config.other_servers import ADVICE
from orchestrator.config.settings import Config
from orchestrator.config.sources import flag
from tests.support.paths import ROOT


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"baton {version}\n")


@pytest.mark.parametrize("arguments", [["a/b"], ["--model", "a/b"], ["--decode", "2", "a/b", "--model=a/b"]])
def test_the_model_is_an_argument_or_a_flag_and_overrides_the_variable(arguments, monkeypatch):
    served = []
    monkeypatch.setattr("orchestrator.cluster.preflight.preflight", lambda config: config)
    monkeypatch.setattr(
        "orchestrator.cluster.supervisor.supervise", lambda check, *_, **__: served.append(check().model) or 0
    )
    result = CliRunner().invoke(app, ["serve", *arguments], env={"BATON_MODEL": "c/d"})
    assert (result.exit_code, served) == (0, ["a/b"])


def test_two_models_are_refused():
    result = CliRunner().invoke(app, ["serve", "a/b", "--model", "c/d"])
    assert result.exit_code == 2
    assert "'a/b' and as 'c/d'" in result.output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], ("env-*",)), (["--model-alias", "a-*, b", "--model-alias", "c"], ("a-*", "b", "c"))],
)
def test_a_lists_flag_may_be_repeated(arguments, expected, monkeypatch):
    served = []
    monkeypatch.setattr("orchestrator.cluster.preflight.preflight", served.append)
    monkeypatch.setattr("orchestrator.cluster.supervisor.supervise", lambda check, *_, **__: check() or 0)
    CliRunner().invoke(app, ["serve", *arguments], env={"BATON_MODEL_ALIAS": "env-*"})
    assert [config.api().model_alias for config in served] == [expected]


def test_a_command_line_of_vllm_gets_a_line_for_each_flag_and_shows_no_value():
    theirs = (
        "a/b --port 1 -tp 2 --max_model_len=99 --api-key=hunter2 --enable-auto-tool-choice --decod 2 --zzz"
    )
    result = CliRunner().invoke(app, ["serve", "--served-model-name", "-x", *theirs.split()])
    said = [
        "--gpus-per-worker",
        "--max-length",
        "--api-keys",
        "by default",
        "mean --decode?",
        "--vllm-options",
    ]
    assert result.exit_code == 2
    assert all(text in line for text, line in zip(said, result.output.splitlines(), strict=True))
    assert "hunter2" not in result.output


def test_a_config_file_of_vllm_gets_the_same_advice(tmp_path):
    (file := tmp_path / "vllm.yaml").write_text("max-num-seqs: 8")
    assert "use --max-sequences" in CliRunner().invoke(app, ["serve", "--config", str(file)]).output


def test_the_advice_names_only_flags_that_exist_and_the_manual_lists_theirs():
    ours = {flag(key) for key in Config.model_fields}
    assert set(re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))) <= ours
    assert not {f"--{name}" for name in ADVICE} & ours
    table = (ROOT / "docs/use/from-vllm.md").read_text()
    theirs = " ".join(row.split("|")[1] for row in table.splitlines() if row.startswith("| `-"))
    assert set(re.findall(r"`--?([a-z-]+)`", theirs)) == ADVICE.keys()


@pytest.mark.parametrize("name", ["", *get_command(app).commands])
def test_help_is_whole_in_80_columns(name):
    top = get_command(app)
    command = top.commands.get(name, top)
    text = CliRunner().invoke(app, [*name.split(), "--help"], env={"COLUMNS": "80"}, terminal_width=78).output
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"\w(\.\.\.|…)", text)
    for parameter in command.params:
        assert "".join((parameter.help or "").split()) in "".join(text.split())
        if parameter.param_type_name == "option":
            assert {*parameter.opts, *parameter.secondary_opts} <= set(re.findall(r"-[\w-]+", text))
