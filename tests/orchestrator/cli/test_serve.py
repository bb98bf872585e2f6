import tomllib

import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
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
        "orchestrator.cluster.supervisor.supervise", lambda config, reload: served.append(config.model) or 0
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
    monkeypatch.setattr("orchestrator.cluster.supervisor.supervise", lambda config: 0)
    CliRunner().invoke(app, ["serve", *arguments], env={"BATON_MODEL_ALIAS": "env-*"})
    assert [config.api().model_alias for config in served] == [expected]
