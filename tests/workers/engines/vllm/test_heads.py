"""Handoffs between workers of unequal sizes, with real ranks, shards and transports. These need no vLLM."""

import asyncio
import math
import random
from types import SimpleNamespace

import pytest
import torch

from tests.support.pattern import PatternEngine, node
from tests.support.waiting import until
from transfer.handoff.peer import HandoffFailed
from transfer.pages.seals import Seals
from transfer.protocol.messages import Cause
from workers.api.vllm_options import UnsupportedError
from workers.engines.vllm.heads import cut_by_heads
from workers.engines.vllm.planes import map_cache
from workers.engines.vllm.rank import Rank
from workers.engines.vllm.shard import open_shards

BLOCKS, BLOCK, WIDTH = 16, 4, 8
TOKENS = list(range(100, 114))
PAGES = 4
LAYERS = ["0.attn", "1.attn"]
INDEXER = "0.indexer.k_cache"


class RanksEngine(PatternEngine):
    """Each rank has the heads that vLLM would give it, and a copy of the indexer's one."""

    def __init__(self, ranks, shards, heads):
        self.heads = dict(zip(LAYERS, heads, strict=True)) | {INDEXER: 1}
        self.size = ranks
        local = {name: max(1, count // ranks) for name, count in self.heads.items()}
        # A block's layers lie side by side, so a read that joined them would overwrite another shard.
        memory = torch.zeros(ranks, BLOCKS, sum(local.values()), BLOCK, WIDTH, dtype=torch.uint8)
        self.caches = [dict(zip(local, one.split([*local.values()], dim=1), strict=True)) for one in memory]
        kernels = dict.fromkeys(local, "pattern")
        self.ranks = [Rank(caches, kernels, local, BLOCKS, shards // ranks) for caches in self.caches]
        group = SimpleNamespace(layer_names=list(local), enable_kv_transfer=True)
        manager = type("FullAttentionManager", (), {"block_size": BLOCK})()
        self.cache = map_cache([group], [manager], self.ranks[0].info.layers)
        super().__init__(self.cache.layout, BLOCKS)
        self.stores = [WholeRank(caches, self.cache.layers) for caches in self.caches]

    def open_shards(self, settings):
        shards = open_shards([rank.info.address for rank in self.ranks], self.cache, settings, lambda: 0)
        self.seals = Seals(self.pins, shards, {plane.name: plane.aliases for plane in self.layout.planes})
        return shards

    def content(self, prefix, length, plane, index, rank):
        page, found = prefix.hash(plane.page_end(index, length)), b""
        for name in self.cache.layers[plane.name]:
            first = rank * self.heads[name] // self.size
            for head in range(first, first + self.caches[rank][name].shape[1]):
                found += random.Random(page + f"{name}/{head}".encode()).randbytes(BLOCK * WIDTH)
        return found


class WholeRank:
    """A rank's pages as its model sees them, uncut."""

    def __init__(self, caches, layers):
        self._rows = {plane: [caches[name].flatten(1) for name in names] for plane, names in layers.items()}

    def gather(self, plane, pages):
        return torch.cat([rows[pages] for rows in self._rows[plane]], dim=1).numpy().tobytes()

    def scatter(self, plane, pages, data):
        views = self._rows[plane]
        parts = torch.frombuffer(bytearray(data), dtype=torch.uint8).split([v.shape[1] for v in views])
        for rows, part in zip(views, parts, strict=True):
            rows[pages] = part


def engines(sizes, heads):
    return [RanksEngine(ranks, math.lcm(*sizes), heads) for ranks in sizes]


@pytest.fixture(params=["nixl", "grpc"])
def transport(request):
    return request.param


@pytest.mark.parametrize(
    ("sizes", "heads"),
    [((1, 2), (1, 1)), ((1, 2), (4, 4)), ((1, 4), (2, 2)), ((2, 3), (6, 6)), ((1, 2), (1, 2))],
    ids=["MLA", "many heads", "fewer heads than ranks", "neither divides the other", "layers differ"],
)
async def test_each_rank_gets_its_own_heads_in_either_direction(sizes, heads, transport):
    one, other = engines(sizes, heads)
    async with node(one, transport=transport) as small, node(other, transport=transport) as large:
        for source, sink in ((small, large), (large, small)):
            await sink.fetch(source.address, TOKENS)
            moved = sink.metric("baton_transfer_bytes_total", plane="index_k", transport=transport)
            assert moved == PAGES * BLOCK * WIDTH * sink.engine.size
            if len(set(heads)) == 1:
                moved = sink.metric("baton_transfer_bytes_total", plane="kv", transport=transport)
                assert moved == PAGES * BLOCK * WIDTH * len(LAYERS) * max(heads[0], sink.engine.size)
        await until(lambda: one.is_idle() and other.is_idle())


async def test_copies_on_the_source_need_not_be_equal_bit_for_bit(transport):
    ours, theirs = engines((1, 2), (1, 1))
    content = theirs.content
    theirs.content = lambda *where: content(*where)[:: -1 if where[-1] else 1]
    async with node(theirs, transport=transport) as source, node(ours, transport=transport) as sink:
        await sink.fetch(source.address, TOKENS)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
async def test_damage_since_the_first_seal_is_found_at_both_ends(sizes, heads):
    theirs, ours = engines(sizes, (heads, heads))
    async with node(theirs, transport="grpc") as source, node(ours, transport="grpc") as sink:
        committed = await sink.pull(source.address, TOKENS)
        page = committed.reservation.empty["kv0"][0]
        assert await ours.seals.damaged({"kv0": [page]}) == {}
        ours.caches[-1]["1.attn"][page, -1, -1, -1] ^= 1
        assert await ours.seals.damaged({"kv0": [page]}) == {"kv0": [page]}
        ours.release(committed.reservation)

        # The last head that is read goes bad on the source, between its seal and the read.
        last = source.shards[heads - 1]

        async def gather(plane, pages, real=last.gather):
            if plane == "kv0":
                theirs.caches[1 - heads]["1.attn"][list(pages), -1, -1, -1] ^= 1
            return await real(plane, pages)

        last.gather = gather
        with pytest.raises(HandoffFailed) as failure:
            await asyncio.wait_for(sink.pull(source.address, TOKENS), 30)
        assert failure.value.cause is Cause.DAMAGED


async def test_a_worker_that_cuts_its_cache_otherwise_is_refused_by_name():
    cut, whole = RanksEngine(1, 2, (1, 1)), RanksEngine(1, 1, (1, 1))
    async with node(cut, transport="grpc") as source, node(whole, transport="grpc") as sink:
        with pytest.raises(HandoffFailed, match="shards is '1' on the sink and '2' on the source"):
            await sink.pull(source.address, TOKENS)


@pytest.mark.parametrize(
    "cache",
    [torch.zeros(8, 16, 2, 4).transpose(1, 2), torch.zeros(8, 4, 16, 4), torch.zeros(16, 2, 16, 4)],
    ids=["token-major", "keys apart from values", "split blocks"],
)
def test_heads_that_do_not_lie_apart_are_refused_only_where_they_must_be_cut(cache):
    assert cut_by_heads("0.attn", cache, heads=2, blocks=8, shards=1)[0] is cache
    with pytest.raises(UnsupportedError, match=r"tensor_parallel_size.*heads of 0\.attn"):
        cut_by_heads("0.attn", cache, heads=2, blocks=8, shards=2)
