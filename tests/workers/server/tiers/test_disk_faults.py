"""A real worker on a disk that fails: the right answer, one log line and a metric."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.support.engines import random_tokens, request, running
from tests.support.paths import ROOT
from tests.support.pools import metric, pools
from tests.support.tiered import SEEDED, disk, flush
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import worker_process
from tests.support.waiting import until
from transfer.protocol.settings import HandoffSettings
from workers.api.config import EngineConfig, WorkerConfig

PROMPTS = [random_tokens(200, seed) for seed in range(3)]
SMALL = {"cache_tokens": 256, "max_length": 240, "deterministic": True}
"""Each prompt evicts the one before."""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def right(llama):
    async def answers():
        async with running(llama, deterministic=True) as plain:
            return [(await plain.generate(request(prompt, 4, SEEDED))).bits for prompt in PROMPTS]

    return asyncio.run(answers())


@pytest.fixture
def small_disk(tmp_path):
    """It has room for one of the prompts."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160k,mode=700", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@asynccontextmanager
async def serving(model, folder, right, caplog):
    caplog.set_level(logging.WARNING)
    caplog.clear()
    async with pools(model, decode=1, tiers=disk(folder), **SMALL) as cluster:
        (worker,) = cluster.workers

        async def ask(*numbers):
            """Checks each answer, and returns how many tokens were cached."""
            cached = []
            for number in numbers:
                answer = await cluster.generate(request(PROMPTS[number], 4, SEEDED))
                assert answer.bits == right[number]
                cached.append(answer.cached_tokens)
                await flush(worker)
            return cached

        def faults(kind):
            count = metric(worker, "baton_tier_faults_total", tier="disk", kind=kind)
            assert count == metric(worker, "baton_tier_faults_total")
            return count

        yield SimpleNamespace(ask=ask, faults=faults, worker=worker)
        await cluster.wait_idle()
        assert metric(worker, "baton_damaged_pages_total") == 0


def records(folder):
    return sorted(folder.glob("baton-pages-1/records/*"))


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_at(offset):
    def flip(file):
        data = bytearray(file.read_bytes())
        data[offset] ^= 1
        file.write_bytes(data)

    return flip


@pytest.mark.parametrize("damage", [cut, flip_at(40), flip_at(-1)], ids=["cut", "header bit", "page bit"])
async def test_a_damaged_file_is_computed_again_and_replaced(llama, tmp_path, right, caplog, damage):
    (foreign := tmp_path / "notes.txt").write_text("not Baton's")
    async with serving(llama, tmp_path, right, caplog) as served:
        await served.ask(0)
        (file,) = records(tmp_path)
        await served.ask(1, 2)
        damage(file)
        assert await served.ask(0) == [0]
        assert await served.ask(1, 2, 0) == [192] * 3
        assert served.faults("damaged") == 1
    (line,) = caplog.messages
    assert file.name in line and foreign.exists()


@pytest.mark.parametrize("kept_bytes", [0, 1024], ids=["files", "pages"])
async def test_swapped_files_are_not_used(llama, tmp_path, right, caplog, kept_bytes):
    async with serving(llama, tmp_path, right, caplog) as served:
        await served.ask(0, 1)
        files = records(tmp_path)
        await served.ask(2)
        contents = [file.read_bytes() for file in files]
        for file, own, other in zip(files, contents, contents[::-1], strict=True):
            file.write_bytes(own[:kept_bytes] + other[kept_bytes:])
        assert await served.ask(0, 1) == [0, 0]
        assert served.faults("damaged") == 2
    assert sorted(file.name in line for file in files for line in caplog.messages) == [0, 0, 1, 1]


async def test_a_folder_that_is_deleted_while_serving_is_made_anew(llama, tmp_path, right, caplog):
    async with serving(llama, folder := tmp_path / "cache", right, caplog) as served:
        await served.ask(0, 1, 2)
        shutil.rmtree(folder)
        assert await served.ask(0, 1) == [0, 0]
        assert await served.ask(2, 0) == [0, 192]
        assert served.faults("deleted") == 1
    (line,) = caplog.messages
    assert "was deleted" in line


async def test_a_full_disk_keeps_what_fits(llama, small_disk, right, caplog):
    async with serving(llama, small_disk, right, caplog) as served:
        assert await served.ask(0, 1, 2, 0) == [0] * 4
        assert served.faults("full") and records(small_disk)
    (line,) = caplog.messages
    assert "is full" in line


async def test_a_read_only_disk_still_gives_what_it_has(llama, small_disk, right, caplog):
    async with serving(llama, small_disk, right, caplog) as served:
        await served.ask(0)
        await asyncio.to_thread(subprocess.run, ["mount", "-o", "remount,ro", small_disk], check=True)
        assert await served.ask(1, 2, 0, 1) == [0, 0, 192, 0]
        assert served.faults("unusable")
    (line,) = caplog.messages
    assert "Read-only file system" in line


KILLED_IN_ITS_SECOND_WRITE = """
import os, sys

def kill(event, arguments, writes=[]):
    if event == "os.rename" and arguments[0] == "partial":
        if writes:
            os.truncate(os.open("partial", os.O_WRONLY, dir_fd=arguments[2]), 4096)
            os.kill(os.getpid(), 9)
        writes.append(arguments)

sys.addaudithook(kill)
"""


@pytest.mark.full
async def test_a_worker_that_is_killed_in_a_write_leaves_no_bad_page(llama, tmp_path, right, caplog):
    engine, folder = EngineConfig(str(llama), dtype="float32", device="cpu", **SMALL), tmp_path / "cache"
    config = WorkerConfig("decode", engine, HandoffSettings(transport="grpc"), tiers=disk(folder))
    (tmp_path / "sitecustomize.py").write_text(KILLED_IN_ITS_SECOND_WRITE)
    async with worker_process(config, {"PYTHONPATH": f"{tmp_path}:{ROOT}"}) as ready:
        remote = await ready()
        await remote.ask(request(PROMPTS[0], 4))
        await until(lambda: records(folder))
        asking = asyncio.create_task(remote.ask(request(PROMPTS[1], 4)))
        assert await remote.process.wait() == -signal.SIGKILL
        asking.cancel()
    assert (partial := folder / "baton-pages-1/partial").exists()
    async with serving(llama, folder, right, caplog) as served:
        assert await served.ask(0, 1, 2, 1) == [192, 0, 0, 192]
        assert served.faults("damaged") == 1
    (line,) = caplog.messages
    assert "partial" in line and not partial.exists()
