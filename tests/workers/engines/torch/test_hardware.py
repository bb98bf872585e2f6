import pytest
import torch
from safetensors.torch import load_file

from tests.support.tiny_llama import write_tiny_llama
from transfer.pages.layout import Layout, Plane, Role
from workers.api.config import EngineConfig
from workers.checkpoint.files import CheckpointError, locate
from workers.engines.torch import hardware
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.hardware import cache_tokens
from workers.engines.torch.kernels import library

GIB, TOKEN_BYTES = 2**30, 2**17
LAYOUT = Layout((Plane("kv", Role.KV, 16, 16 * TOKEN_BYTES, ""),))


@pytest.mark.parametrize(
    ("share", "free", "left"),
    [(1, 20, 20), (1, 10, 10), (0.5, 20, 8), (0.5, 10, 8)],
    ids=["alone", "beside another program", "first of two", "second of two"],
)
def test_a_gpus_pool_stays_within_the_workers_share(monkeypatch, share, free, left):
    """The GPU has 24 GiB, and this worker's weights take 4."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 4 * GIB)
    tokens = cache_tokens(LAYOUT, EngineConfig("", gpu_share=share), torch.device("cuda"), 32768)
    assert tokens * TOKEN_BYTES == pytest.approx(0.8 * left * GIB, rel=1e-3)


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_every_cpu_is_deterministic_by_default(tmp_path, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(library, "load", lambda: "compiled")
    checkpoint = locate(str(write_tiny_llama(tmp_path, dtype="bfloat16")), weights=True)

    def chosen(**settings):
        options = hardware.model_options(EngineConfig("", device="cpu", **settings), checkpoint)
        return options.dtype, options.deterministic, bool(options.kernels)

    assert chosen() == (torch.float32, True, True)
    assert chosen(dtype="bfloat16") == (torch.bfloat16, True, True)
    assert chosen(dtype="bfloat16", deterministic=False) == (torch.bfloat16, False, not has_bfloat16)


@pytest.mark.parametrize(
    ("saved_as", "dtype", "size"),
    [(torch.bfloat16, "float32", 2), (torch.float32, "float32", 4), (torch.float32, "float16", 2)],
)
def test_the_memory_check_counts_a_weight_as_it_is_kept(tmp_path, monkeypatch, saved_as, dtype, size):
    if not library.load():
        pytest.skip("needs the kernels")
    model = write_tiny_llama(tmp_path, saved_as=saved_as)
    needed = size * sum(tensor.numel() for tensor in load_file(model / "model.safetensors").values())
    config = EngineConfig(str(model), device="cpu", dtype=dtype, cache_tokens=16)
    monkeypatch.setattr(hardware, "host_memory", lambda: needed)
    TorchEngine(config)
    monkeypatch.setattr(hardware, "host_memory", lambda: needed - 1)
    with pytest.raises(CheckpointError, match="the weights of"):
        TorchEngine(config)
