"""Real NIXL reads between stores whose segments lie in many ways: few descriptors, and no byte too many."""

import asyncio
import uuid
from contextlib import closing

import pytest
import torch

from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.store import PageStore
from transfer.protocol.settings import HandoffSettings
from transfer.transports.nixl_agent import NixlAgent

WIDTH, PAGES, PADDING = 64, 4, 0xEE
LAYOUT = Layout(
    (Plane("kv", Role.KV, 4, 3 * WIDTH, "bytes"), Plane("index", Role.INDEX_K, 4, WIDTH, "bytes"))
)
# Where in one storage the three segments of "kv" and that of "index" begin, and the stride of their pages.
PLACES = {
    "dense": ([0, 64, 128, 192], 256),
    "padded": ([0, 72, 144, 216], 288),
    "out of order": ([144, 0, 72, 216], 288),
    "around another plane": ([0, 64, 192, 128], 256),
    "layer by layer": ([0, 256, 512, 768], 64),
    "padded, layer by layer": ([0, 288, 576, 864], 72),
}


def store(places, seed):
    offsets, stride = PLACES[places]
    memory = torch.full((2048,), PADDING, dtype=torch.uint8)
    views = [memory.as_strided((PAGES, WIDTH), (stride, 1), offset) for offset in offsets]
    for number, view in enumerate(views):
        view.random_(generator=torch.Generator().manual_seed(4 * seed + number))
    return memory, PageStore(LAYOUT, {"kv": views[:3], "index": views[3:]})


@pytest.mark.parametrize(
    ("here", "there", "descriptors"),
    [
        ("padded", "padded", 1),
        ("out of order", "out of order", 1),
        ("around another plane", "around another plane", 2),
        ("dense", "around another plane", 2),
        ("padded", "dense", 3),
        ("layer by layer", "dense", 3),
        ("padded, layer by layer", "padded, layer by layer", 3),
    ],
)
async def test_a_read_joins_what_lies_side_by_side_at_both_ends(here, there, descriptors):
    (memory, sink), (_, source), (expected, model) = store(here, 0), store(there, 1), store(here, 0)
    model.scatter("kv", [2, 0], source.gather("kv", [1, 3]))
    name, settings = uuid.uuid4().hex, HandoffSettings()
    with (
        closing(NixlAgent(name, source, settings)) as theirs,
        closing(NixlAgent(uuid.uuid4().hex, sink, settings)) as ours,
    ):
        await asyncio.wrap_future(ours.connect(name, theirs.endpoint))
        await asyncio.wrap_future(ours.read(name, "kv", [1, 3], [2, 0]))
        assert len(ours._peers[name].theirs.rows("kv", [0])[1]) == descriptors
    assert torch.equal(memory, expected)
