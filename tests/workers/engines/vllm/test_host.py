"""What a worker checks and sets before vLLM loads a model. Only the choice of compilers needs vLLM."""

import os
import sysconfig
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.support.pattern import LAYOUT
from tests.support.vllm_workers import needs_vllm
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import LocalShard
from workers.api.config import EngineConfig
from workers.api.vllm_options import UnsupportedError
from workers.api.vllm_requirements import check_heads, check_nvcc, check_shared_memory
from workers.engines.vllm import start


def install(folder, name, says=""):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\necho '{says}'\n")
    (folder / "bin" / name).chmod(0o755)


def test_heads_must_divide_among_the_ranks_or_the_ranks_among_them():
    check_heads({"num_attention_heads": 24, "num_key_value_heads": 4}, (2, 8))
    for heads, kv_heads in ((24, 6), (6, 1)):
        with pytest.raises(UnsupportedError, match=f"{kv_heads} KV heads do not divide evenly among 4 ranks"):
            check_heads({"num_attention_heads": heads, "num_key_value_heads": kv_heads}, (1, 4))


def test_dockers_own_shared_memory_does_only_for_single_ranks(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    check_shared_memory([1, 1])
    with pytest.raises(UnsupportedError, match=r"64 MiB free.*--shm-size"):
        check_shared_memory([1, 2])


def test_nvcc_must_be_where_vllm_looks_and_recent(tmp_path):
    with pytest.raises(UnsupportedError, match=f"there is no {tmp_path}/bin/nvcc"):
        check_nvcc({"CUDA_HOME": str(tmp_path)})
    install(tmp_path, "nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    with pytest.raises(UnsupportedError, match=r"is release 12\.8; .* 12\.9 or newer"):
        check_nvcc({"PATH": str(tmp_path / "bin")})
    install(tmp_path, "nvcc", "Cuda compilation tools, release 13.0, V13.0.88")
    check_nvcc({"CUDA_PATH": str(tmp_path)})


@needs_vllm
def test_only_sparse_attention_on_a_gpu_needs_compilers(tmp_path, monkeypatch):
    gpu = SimpleNamespace(is_cuda=lambda: True, is_device_capability_family=lambda family: family == 120)
    sparse, dense = SimpleNamespace(config={"index_topk": 512}), SimpleNamespace(config={})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    start._check_compilers(sparse)
    monkeypatch.setattr("vllm.platforms.current_platform", gpu)
    start._check_compilers(dense)
    for missing in ("nvcc", "ninja"):
        with pytest.raises(UnsupportedError, match=missing):
            start._check_compilers(sparse)
        install(tmp_path, missing)
    start._check_compilers(sparse)


@pytest.mark.parametrize(("ranks", "gpus", "threads"), [(1, 0, "8"), (4, 4, "2"), (16, 0, "1")])
def test_ranks_divide_the_threads_and_find_pips_programs(ranks, gpus, threads, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/usr/bin", "OMP_NUM_THREADS": "3"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    start._prepare_environment(EngineConfig("", threads=8, vllm_options={"tensor_parallel_size": ranks}))
    assert os.environ["OMP_NUM_THREADS"] == threads
    assert ("VLLM_OMP_NUM_THREADS_SET_BY_VLLM" in os.environ) == bool(gpus)
    assert os.get_exec_path()[0] == "/usr/bin"
    assert sysconfig.get_path("scripts") in os.get_exec_path()


async def test_each_thread_of_a_shard_takes_the_device_of_its_pages(monkeypatch):
    store = PageStore.allocate(LAYOUT, {plane.name: 2 for plane in LAYOUT.planes}, torch.device("cpu"))
    taken = {}
    for module in ("transfer.pages.digester", "transfer.transports.nixl_agent"):
        monkeypatch.setattr(
            f"{module}.use_device", lambda device: taken.update({threading.current_thread().name: device})
        )
    shard = LocalShard(store, HandoffSettings(transport="nixl"))
    await shard.fence(), await shard.digests("kv", [0])
    shard.close()
    assert taken == dict.fromkeys(["baton-fence_0", "baton-pages_0", "baton-nixl"], store.device)
