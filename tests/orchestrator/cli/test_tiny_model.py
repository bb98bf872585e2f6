import pytest
from typer.testing import CliRunner

from orchestrator.cli.main import app
from workers.checkpoint.files import locate
from workers.engines.torch.servable import check_servable


def run(*args):
    return CliRunner().invoke(app, ["tiny-model", *map(str, args)])


@pytest.mark.parametrize("kind", ["v4", "v32"])
def test_writes_a_servable_model(kind, tmp_path):
    folder = tmp_path / "new" / "model"
    assert run(kind, folder).exit_code == 0
    checkpoint = locate(str(folder), weights=True)
    check_servable(checkpoint)
    assert checkpoint.model_type == f"deepseek_{kind}"


def test_leaves_other_files_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    result = run("v4", tmp_path)
    assert (result.exit_code, "new or empty folder" in result.stderr) == (1, True)
    assert run("v4", notes).exit_code == 2
    assert list(tmp_path.iterdir()) == [notes]
