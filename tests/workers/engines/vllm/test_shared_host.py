"""What another user could change is refused before vLLM is imported."""

import tempfile

import pytest

from tests.support.tiny_llama import write_tiny_llama
from transfer.protocol.settings import HandoffSettings
from workers.api.config import EngineConfig
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import CheckpointError
from workers.engines.vllm import start


class Accepted(Exception):
    pass


@pytest.fixture
def load(tmp_path, monkeypatch):
    def stop(config):
        raise Accepted

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(start, "_prepare_environment", stop)
    for name in ("model", "modules"):
        (tmp_path / name).mkdir(0o755)
    model = str(write_tiny_llama(tmp_path / "model"))
    (tmp_path / "model" / "modeling.py").touch(0o644)
    return lambda **options: start.load(EngineConfig(model, vllm_options=options), HandoffSettings())


@pytest.mark.parametrize("name", ["model", "model/modeling.py", "model/config.json", "modules"])
def test_a_worker_trusts_no_remote_code_that_anyone_can_change(load, tmp_path, name):
    with pytest.raises(Accepted):
        load(trust_remote_code=True)
    (tmp_path / name).chmod(0o777)
    with pytest.raises(Accepted):
        load()
    with pytest.raises(CheckpointError, match=f"everyone can write {tmp_path / name};"):
        load(trust_remote_code=True)


def test_the_ranks_sockets_go_in_no_folder_in_which_anyone_can_rename(load, tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    temp.chmod(0o1777)
    with pytest.raises(Accepted):
        load()
    temp.chmod(0o777)
    with pytest.raises(UnsupportedError, match="set TMPDIR"):
        load()
