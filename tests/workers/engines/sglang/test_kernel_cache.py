"""Where compiled kernels are kept. This needs no SGLang."""

import os
import tempfile
from pathlib import Path

import pytest

from workers.engines.sglang.kernel_cache import choose_kernel_cache


@pytest.mark.parametrize("opened", [".", "jit", "cute_aot"])
def test_kernels_stay_in_sglangs_folder_unless_anyone_can_write_there(tmp_path, monkeypatch, opened):
    def start():
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"SGLANG_CACHE_DIR": str(root)})
            choose_kernel_cache()
            return [Path(folder) for folder in os.environ.values()]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = tmp_path / "kernels"
    assert root / opened in start()
    assert all(folder.is_relative_to(root) for folder in start())
    (root / opened).chmod(0o777)
    assert not any(folder.is_relative_to(root / opened) for folder in start())
