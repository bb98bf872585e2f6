import os
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.cluster.preflight import preflight
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from tests.support.cluster import free_port, shared_ray
from tests.support.tiny_llama import write_tiny_llama
from workers.checkpoint.files import CheckpointError


@pytest.fixture
def check(tmp_path, monkeypatch):
    for name in ("KUBERNETES_SERVICE_HOST", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "ray" / "token"))
    model = str(write_tiny_llama(tmp_path))
    return lambda **settings: preflight(Config(model=model, port=free_port(), **settings))


@pytest.mark.parametrize("shared", ["ray", "ray/token"])
@pytest.mark.parametrize("address", [None, "auto"])
def test_a_token_that_anyone_can_change_is_refused(check, tmp_path, monkeypatch, shared, address):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    check()
    assert (tmp_path / "ray" / "token").stat().st_mode & 0o777 == 0o600
    (tmp_path / shared).chmod(0o777)
    with pytest.raises(ConfigError, match=f"Ray's token .*everyone can write {tmp_path / shared};"):
        check(address=address)


def test_a_keys_file_is_read_before_ray_starts_and_named_so_that_routers_find_it(
    check, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="cannot read the keys file"):
        check(keys_file="keys.yaml")
    (tmp_path / "keys.yaml").write_text("keys:\n- name: a\n")
    with pytest.raises(ConfigError, match="line 2: this entry needs a key"):
        check(keys_file="keys.yaml")
    (tmp_path / "keys.yaml").write_text("keys: []")
    assert check(keys_file="keys.yaml").keys_file == str(tmp_path / "keys.yaml")
    assert not Config(host="0.0.0.0", cors_origins="*", keys_file="keys.yaml").api().on_loopback


def test_ranks_that_the_model_or_the_host_cannot_take_are_refused(check, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.preflight.find_spec", lambda name: name)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1 << 30))
    check(engine="vllm", decode_gpus_per_worker=2)
    with pytest.raises(ConfigError, match="2 KV heads do not divide evenly among 3 ranks"):
        check(engine="vllm", decode_gpus_per_worker=3)
    with pytest.raises(ConfigError, match=r"/dev/shm has 1024 MiB free.* 1328 MiB"):
        check(engine="vllm", gpus_per_worker=2)


def test_a_models_code_that_anyone_can_change_is_refused(check, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    (tmp_path / "modeling.py").touch()
    (tmp_path / "modeling.py").chmod(0o666)
    check(engine="vllm", address="auto")
    with pytest.raises(CheckpointError, match=r"modeling\.py: everyone"):
        check(engine="vllm", address="auto", vllm_options={"trust-remote-code": True})


def test_auto_finds_only_this_users_cluster(check, tmp_path, monkeypatch):
    address = shared_ray()
    (tmp_path / "ray").mkdir(0o755)
    (tmp_path / "ray" / "ray_current_cluster").write_text("127.0.0.1:1")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    def raylet(user, port):
        arguments = ["raylet", f"--gcs-address=127.0.0.1:{port}"]
        return SimpleNamespace(
            info={"name": "raylet", "uids": SimpleNamespace(real=user), "cmdline": arguments}
        )

    # Of the host's real processes, only those of this test run.
    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    real, others = psutil.process_iter, [raylet(os.getuid() + 1, 2)]
    monkeypatch.setattr(
        psutil, "process_iter", lambda attrs: [p for p in real(attrs) if p.pid in ours] + others
    )
    assert check(address="auto").address == address
    others.append(raylet(os.getuid(), 3))
    with pytest.raises(ConfigError, match="you run the Ray clusters at"):
        check(address="auto")
