from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from workers.checkpoint.files import Checkpoint
from workers.engines.torch import weights


def test_a_file_is_opened_for_every_so_many_bytes_and_then_unmapped(tmp_path, monkeypatch):
    file, opened = tmp_path / "model.safetensors", []
    save_file({f"expert.{i}": torch.full([64], float(i)) for i in range(300)}, file)
    stored = weights.Weights(Checkpoint(tmp_path, {}))
    monkeypatch.setattr(weights, "_MAPPED_BYTES", 100 * 64 * 4)
    monkeypatch.setattr(weights, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    tensors = [stored[f"expert.{i}"] for i in range(300)]
    assert [tensor.mean() for tensor in tensors] == list(range(300))
    assert len(opened) == 3
    assert str(file) not in Path("/proc/self/maps").read_text()


def test_a_slow_load_logs_how_far_it_is(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", weights.__name__)
    save_file({"a": torch.zeros(1), "b": torch.zeros(3)}, tmp_path / "model.safetensors")
    stored = weights.Weights(Checkpoint(tmp_path, {}))
    monkeypatch.setattr(weights, "PROGRESS_SECONDS", 0)
    assert [len(stored[name]) for name in "aab"] == [1, 1, 3]
    assert caplog.messages == [f"Loaded {share}% of the weights" for share in (25, 25, 100)]
