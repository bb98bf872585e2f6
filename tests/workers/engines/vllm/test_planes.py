"""Layouts from registered caches, for the shapes that no model in these tests has. These need no vLLM."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from workers.api.vllm_options import UnsupportedError
from workers.engines.vllm.planes import Layer, map_cache, segments


def manager(kind, **fields):
    return type(kind, (SimpleNamespace,), {})(block_size=16, **fields)


def mapped(kind, names, registered=None, **fields):
    group = SimpleNamespace(layer_names=names, enable_kv_transfer=True)
    return map_cache(
        [group], [manager(kind, **fields)], dict.fromkeys(registered or names, Layer(64, "bytes"))
    )


@pytest.mark.parametrize("split", [1, 2])
def test_segments_are_exactly_a_blocks_bytes_in_any_order_of_memory(split):
    shape = (3, 4 * split, 2, 5, 6)  # layers, kernel blocks, heads, slots, content
    for order in itertools.permutations(range(4)):
        memory = torch.zeros([shape[dim] for dim in (*order, 4)], dtype=torch.int16)
        layers = memory.permute(*map(order.index, range(4)), 4)
        views = segments(layers[1], blocks=4)
        for view in views:
            view[2] = 0xFF
        expected = torch.zeros(shape, dtype=torch.int16)
        expected[1, 2 * split : 3 * split] = -1
        assert torch.equal(layers, expected)
        assert sum(view.shape[1] for view in views) == split * 2 * 5 * 6 * 2
        if order == (0, 1, 2, 3):
            assert len(views) == 1


def test_index_k_is_told_by_name_and_an_unknown_cache_still_travels():
    cache = mapped("FullAttentionManager", ["l.0.attn", "l.0.attn.indexer.k_cache", "l.0.novel", "l.1.attn"])
    assert [(plane.role, plane.page_bytes) for plane in cache.layout.planes] == [
        ("kv", 128),
        ("index_k", 64),
        ("other", 64),
    ]
    assert list(cache.layout.manifest(17)["other0"]) == [0, 1]


def test_chunked_attention_needs_its_chunk_and_a_ring_its_one_block():
    chunked = mapped("ChunkedLocalAttentionManager", ["l.attn"], attention_chunk_size=64)
    assert list(chunked.layout.manifest(150)["window0"]) == [8, 9]
    (ring,) = mapped("CircularBufferManager", ["l.state_cache"]).layout.planes
    assert ring.slides
    assert list(ring.span(100_000)) == [0]


def test_state_that_could_not_travel_is_refused():
    with pytest.raises(UnsupportedError, match=r"l\.mixer.*MambaManager"):
        mapped("MambaManager", ["l.mixer"])
    with pytest.raises(UnsupportedError, match=r"l\.stray"):
        mapped("FullAttentionManager", ["l.attn"], registered=["l.attn", "l.stray"])
