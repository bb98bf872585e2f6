"""Digests and copies of pages, wherever and however they lie."""

import os
import random
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.support.paths import ROOT
from transfer.pages import digest
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore

PAGES = [4, 0, 2, 4]
# Each is a row's stride, and the columns of its segments.
SHAPES = {
    "whole": (64, [(0, 64)]),
    "several blocks": (20000, [(0, 20000)]),
    "strided": (400, [(200, 328), (8, 72)]),
    "odd": (77, [(1, 8), (20, 22), (30, 77)]),
    "aligned after odd": (64, [(0, 3), (4, 36)]),
    "one byte": (1, [(0, 1)]),
}


def segments(shape, device):
    stride, columns = SHAPES[shape]
    pool = torch.randint(256, (5, stride), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pool = pool.to(device)
    return [pool[:, start:end] for start, end in columns]


def store_of(views):
    plane = Plane("kv", Role.KV, 1, sum(view.shape[1] for view in views), "")
    return PageStore(Layout((plane,)), {"kv": views})


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_and_torch_equal_the_definition(device, shape):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernel is compiled for the GPU in this process")
    views = segments(shape, device)
    expected = []
    for page in PAGES:
        data = bytes(torch.cat([view[page] for view in views]).tolist())
        weights = digest._weights(len(data), torch.device("cpu")).tolist()
        words = (int.from_bytes(data[i : i + 4], "little") for i in range(0, len(data), 4))
        expected.append(sum(word * weight for word, weight in zip(words, weights, strict=True)) % 2**64)
    for take in (digest.with_torch, digest.with_triton, digest.on_device):
        assert take(views, PAGES).tolist() == expected
        assert take(views, []).tolist() == []


@pytest.mark.full
@pytest.mark.parametrize(("item", "item_bytes"), [("*i32", 4), ("*u8", 1)])
def test_the_kernel_compiles_for_a_gpu(item, item_bytes):
    """The interpreter accepts more than the compiler does, and compiling needs no device."""
    pytest.importorskip("triton")
    types = ["*i64", item, "*i64", "*i64", "i32", "i32", "i32", "constexpr", "constexpr"]
    code = f"""
import triton
from transfer.pages.digest_kernel import _add_block as kernel
constants = dict(item_bytes={item_bytes}, block=2048)
source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, {types})), constants)
assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}
    )


def damaged_copies(page):
    rng = random.Random(0)
    for _ in range(100):
        a, b = (8 * i for i in rng.sample(range(len(page) // 8), 2))
        copies = page.repeat(5, 1)
        copies[0, rng.randrange(len(page))] ^= 1 << rng.randrange(8)
        copies[1, [a + 7, b + 7]] ^= 0x80
        copies[2, a : a + 8], copies[2, b : b + 8] = page[b : b + 8], page[a : a + 8]
        copies[3, a:] = 0
        copies[4] = page.roll(a or b)
        yield copies
    yield page.roll(len(page) // 2)[None]


@pytest.mark.parametrize("take", [digest.on_host, digest.with_torch])
def test_damage_is_seen(device, take):
    """Flipped bits, paired top bits, swapped words, a torn write, shifts and swapped layers."""
    if take is digest.on_host and device == "cuda":
        pytest.skip("the host's digest reads host memory")
    page = segments("several blocks", "cpu")[0][0, :2048]
    pool = torch.cat([page[None], *damaged_copies(page)]).to(device)
    sound, *damaged = take(pool.chunk(2, dim=1), range(len(pool))).tolist()
    assert len(damaged) == 501 and sound not in damaged


@pytest.mark.parametrize("shape", SHAPES)
def test_pages_keep_their_digests_when_copied(device, shape):
    views = segments(shape, device)
    source, sink = store_of(views), store_of([torch.zeros_like(view) for view in views])
    sink.fence()()
    sink.scatter("kv", [1, 3], source.gather("kv", [4, 0]))
    assert sink.digests("kv", [1, 3]).tolist() == source.digests("kv", [4, 0]).tolist()
    assert not any(sink.gather("kv", [0, 2, 4]))


def test_torch_takes_over_where_triton_cannot_build_its_launcher(device, monkeypatch, caplog):
    def fail(segments, pages):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(digest, "with_triton", fail)
    monkeypatch.setattr(digest, "_kernel_runs", cache(digest._kernel_runs.__wrapped__))
    views = segments("strided", device)
    for _ in range(2):
        assert digest.on_device(views, PAGES).tolist() == digest.with_torch(views, PAGES).tolist()
    assert caplog.text.count("Failed to find C compiler") == 1
