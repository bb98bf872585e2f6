"""From the caches that vLLM registers to planes of pages. Relies on layer names, tensors and block tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from transfer.pages.layout import Layout, PageTables, Plane, Role
from workers.api.vllm_options import UnsupportedError

_FAR = 1 << 30
"""Past any window."""
DFLASH_MANAGER = "DFlashSlidingWindowManager"


def _window(manager: Any) -> tuple[int, int, int]:
    return manager.block_size, 1, _FAR - manager.get_num_skipped_tokens(_FAR)


# For each of vLLM's block managers, its plane's (page_tokens, ratio, lookback).
_SPANS: dict[str, Callable[[Any], tuple[int, int, int | None]]] = {
    "FullAttentionManager": lambda manager: (manager.block_size, 1, None),
    "SlidingWindowManager": _window,
    DFLASH_MANAGER: _window,
    "ChunkedLocalAttentionManager": lambda manager: (manager.block_size, manager.attention_chunk_size, 0),
    # A ring is one block, which never fills and travels once, at the end.
    "CircularBufferManager": lambda _: (_FAR, 1, _FAR),
}
# The sets of managers under which a handoff also carries the window that a later prefix hit needs.
_RESUMABLE = [{"SlidingWindowManager"}, {"SlidingWindowManager", "FullAttentionManager"}]


@dataclass(frozen=True)
class Layer:
    """One layer's cache, as a shard of its rank sees it."""

    page_bytes: int
    format: str
    aliases: int = 1
    """How many of the rank's shards in a row have the same view of it."""


@dataclass(frozen=True)
class CacheMap:
    """A plane is the layers of one of vLLM's cache groups that have one role. A page is a block."""

    layout: Layout
    groups: Mapping[str, int]
    layers: Mapping[str, Sequence[str]]

    def tables(self, blocks: Sequence[Sequence[Any]], length: int) -> PageTables:
        """The manifest's pages among a request's blocks. A null block stands for one that has slid out."""
        tables = {}
        for plane, indexes in self.layout.manifest(length).items():
            held = blocks[self.groups[plane]]
            tables[plane] = {index: held[index].block_id for index in indexes if not held[index].is_null}
        return tables


def map_cache(groups: Sequence[Any], managers: Sequence[Any], layers: Mapping[str, Layer]) -> CacheMap:
    """Every registered layer goes into exactly one plane, or the model is refused."""
    planes, numbers, members = [], {}, {}
    for number, (group, manager) in enumerate(zip(groups, managers, strict=True)):
        kind = type(manager).__name__
        if kind not in _SPANS or not group.enable_kv_transfer or set(group.layer_names) - set(layers):
            raise UnsupportedError(
                f"Baton cannot hand off the cache of {group.layer_names[0]}, which vLLM keeps in a {kind}; "
                "serve with --prefill 0 and vLLM's option enable_prefix_caching set to false"
            )
        page_tokens, ratio, lookback = _SPANS[kind](manager)
        by_role: dict[Role, list[str]] = {}
        for name in group.layer_names:
            by_role.setdefault(role_of(name, slides=lookback is not None), []).append(name)
        for role, names in by_role.items():
            described = " ".join(f"{name}={layers[name].format}" for name in names)
            format = f"{len(names)} x {layers[names[0]].format} #{xxh3_64_hexdigest(described.encode())}"
            page_bytes = sum(layers[name].page_bytes for name in names)
            plane, aliases = f"{role}{number}", math.gcd(*(layers[name].aliases for name in names))
            planes.append(
                Plane(plane, role, page_tokens, page_bytes, format, ratio, lookback, aliases=aliases)
            )
            numbers[plane], members[plane] = number, names
    if strays := set(layers).difference(*members.values()):
        raise UnsupportedError(f"the cache of {min(strays)} is in none of vLLM's groups, so it cannot travel")
    resumable = {type(manager).__name__ for manager in managers} in _RESUMABLE
    return CacheMap(Layout(tuple(planes), resumable), numbers, members)


def role_of(layer: str, *, slides: bool) -> Role:
    if layer.endswith("state_cache"):
        return Role.COMPRESSOR
    if "indexer" in layer.split("."):
        return Role.INDEX_K
    if layer.endswith(("attn", "attention", "swa_cache")):
        return Role.WINDOW if slides else Role.KV
    return Role.OTHER


def segments(cache: torch.Tensor, blocks: int) -> list[torch.Tensor]:
    """A layer's cache as uint8 views `[blocks, bytes]`: one for each dense run of bytes in a block."""
    # A kernel may split each block into several of its own.
    cache = cache.unflatten(0, (blocks, -1))
    size = cache.element_size()
    width, offsets = size, [cache.storage_offset() * size]
    for stride, count in sorted(zip(cache.stride()[1:], cache.shape[1:], strict=True)):
        if stride * size == width and len(offsets) == 1:
            width *= count
        else:
            offsets = [offset + i * stride * size for i in range(count) for offset in offsets]
    raw = torch.empty(0, dtype=torch.uint8, device=cache.device).set_(cache.untyped_storage())
    return [raw.as_strided((blocks, width), (cache.stride(0) * size, 1), offset) for offset in offsets]
