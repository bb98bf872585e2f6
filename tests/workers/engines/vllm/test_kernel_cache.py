"""Where compiled kernels are kept. These need no vLLM."""

import os
import tempfile
from pathlib import Path

import pytest

from workers.engines.vllm.kernel_cache import choose_kernel_cache


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the folders of a worker that starts with these variables."""
    for name in ("home", "temp"):
        (tmp_path / name).mkdir(0o755)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))

    def start(**variables):
        given = {"HOME": tmp_path / "home", **variables}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in given.items()})
            choose_kernel_cache()
            return {name: Path(value) for name, value in os.environ.items() if name != "HOME"}

    return start


def test_all_kernels_are_kept_in_vllms_own_folder_whatever_the_umask(start, tmp_path):
    umask = os.umask(0)
    try:
        first = start()
    finally:
        os.umask(umask)
    assert first["VLLM_CACHE_ROOT"] == tmp_path / "home/.cache/vllm"
    assert {"TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "TILELANG_CACHE_DIR"} < set(first)
    assert all(folder.is_relative_to(first["VLLM_CACHE_ROOT"]) for folder in first.values())
    assert start() == first


def test_a_folder_that_the_user_names_holds(start, tmp_path):
    folders = start(VLLM_CACHE_ROOT=tmp_path / "volume", TRITON_CACHE_DIR="~/mine")
    assert folders["TRITON_CACHE_DIR"] == tmp_path / "home/mine"
    assert folders["TILELANG_CACHE_DIR"].parent == tmp_path / "volume"


@pytest.mark.parametrize("opened", [".", ".cache/vllm", ".cache/vllm/triton"])
def test_no_kernel_comes_from_a_folder_that_anyone_can_write(start, tmp_path, caplog, opened):
    start()
    (shared := tmp_path / "home" / opened).chmod(0o777)
    folders = start()
    assert not any(folder.is_relative_to(shared) for folder in folders.values())
    assert f"everyone can write {shared};" in caplog.text
    assert start() == folders


def test_a_folder_that_cannot_be_made_does_not_stop_the_start(start, tmp_path, caplog):
    (tmp_path / "file").touch()
    folders = start(VLLM_CACHE_ROOT=tmp_path / "file/kernels")
    assert all(folder.is_relative_to(tmp_path / "temp") for folder in folders.values())
    assert "set VLLM_CACHE_ROOT" in caplog.text
