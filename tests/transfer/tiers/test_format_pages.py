"""Format 1 from pool to pool: the keys, the order of pages in a block, and their digests.

A digest is stored beside its page, so a release that changed the order of both would load each page into
another's place, and no check would tell. The folder `format-1-pages` was written by `write_sample` in the
release that made the format. Never write it again.
"""

import shutil
from contextlib import closing
from hashlib import shake_128
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.tier_stores import disk_store, faults, record_files
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import CachedSequence, Reservation
from transfer.pages.seals import Seals
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.tiers.blocks import Blocks
from transfer.tiers.loader import Loader
from transfer.tiers.saver import Saver
from transfer.transports.shard import LocalShard

SAMPLE = Path(__file__).with_name("format-1-pages")
PAGE_BYTES, PAGES, LENGTH = 24, 6, 12
LAYOUT = Layout(
    (
        Plane("kv", Role.KV, 2, PAGE_BYTES, ""),
        Plane("window", Role.WINDOW, 2, PAGE_BYTES, "", lookback=3),
        Plane("index", Role.INDEX_K, 4, PAGE_BYTES, "", ratio=2, aliases=2),
        Plane("tail", Role.COMPRESSOR, 4, PAGE_BYTES, "", lookback=1),
    ),
    lookahead=True,
)
BLOCKS = Blocks(LAYOUT, 2, "sample")
PREFIX = Prefix(range(70_000, 70_001 + LENGTH), b"salt")
TABLES = {plane.name: {index: PAGES - 1 - index for index in plane.span(LENGTH)} for plane in LAYOUT.planes}


def worker():
    """Two shards whose pages have two layers, and an engine that holds all of them."""
    memory = {
        plane.name: torch.zeros(2 // plane.aliases, PAGES, PAGE_BYTES, dtype=torch.uint8)
        for plane in LAYOUT.planes
    }
    shards = [
        LocalShard(
            PageStore(LAYOUT, {name: each[shard % len(each)].split(16, 1) for name, each in memory.items()}),
            HandoffSettings(transport="grpc"),
        )
        for shard in range(2)
    ]
    pools = {name: PagePool(PAGES) for name in memory}
    for pool in pools.values():
        pool.allocate(PAGES)
    seals = Seals(pools, shards, {plane.name: plane.aliases for plane in LAYOUT.planes})
    return SimpleNamespace(pins=pools, seals=seals, release=lambda _: None), shards, memory


def pages(memory):
    """Each page, and what it should hold."""
    for name, table in TABLES.items():
        for shard, pool in enumerate(memory[name]):
            for index, page in table.items():
                yield (
                    pool[page].numpy(),
                    list(shake_128(f"{name} {shard} {index}".encode()).digest(PAGE_BYTES)),
                )


async def write_sample(folder):
    engine, shards, memory = worker()
    for page, content in pages(memory):
        page[:] = content
    for name, table in TABLES.items():
        engine.seals.add(name, list(table.values()))
    saver = Saver(engine, shards, BLOCKS, [disk_store(folder, shape=BLOCKS.shape)])
    with closing(shards[0]), closing(shards[1]):
        saver.add(CachedSequence("", PREFIX, [LENGTH], lambda _: (LENGTH, TABLES)))
        await saver.flush()
        await saver.close()


async def test_each_stored_page_lands_in_its_plane_shard_and_place(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "cache")
    for path in (folder, *folder.rglob("*")):  # A checkout's modes follow the umask.
        path.chmod(0o755)
    (engine, shards, memory), store = worker(), disk_store(folder, shape=BLOCKS.shape)
    loader = Loader(engine, shards, BLOCKS, [store])
    with closing(shards[0]), closing(shards[1]):
        hit = await loader.find(PREFIX.tokens, PREFIX.salt, LENGTH)
        assert hit.length == LENGTH
        assert await loader.load(hit, Reservation("", PREFIX, LENGTH, {}, TABLES), 0)
        await loader.close()
    assert [page.tolist() == content for page, content in pages(memory)] == [True] * 21
    assert not faults(store)


async def test_this_release_writes_the_same_records(tmp_path):
    await write_sample(tmp_path)
    ours, sample = ({path.name: path.read_bytes() for path in record_files(at)} for at in (tmp_path, SAMPLE))
    assert ours == sample and len(sample) == 2
