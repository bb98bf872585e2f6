import pytest
import torch

from transfer.pages.layout import Layout, Plane, Role
from workers.api.config import EngineConfig
from workers.engines.torch.hardware import cache_tokens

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
