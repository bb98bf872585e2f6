"""Baton as vLLM's KV connector. vLLM makes one for its scheduler, and one in each rank.

It moves no bytes and decides nothing: `transfer/` does, through the engine and the ranks' shards.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    SupportsHMA,
)

from workers.engines.vllm.heads import HEAD_MAJOR
from workers.engines.vllm.rank import Rank, RankInfo


class Admissions(Protocol):
    def wanted(self, request: Any, cached: int) -> int | None:
        """How many tokens after the `cached` ones will come by a handoff. None holds the request back."""

    def allocated(self, request: Any, blocks: Any) -> None: ...


@dataclass
class StepNumber(KVConnectorMetadata):  # type: ignore[misc]
    number: int


@dataclass
class RankGreeting(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    info: RankInfo


class BatonConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    # In the scheduler.

    admissions: Admissions
    ranks: list[RankInfo]
    steps = 0
    """How many steps have been scheduled."""

    def set_xfer_handshake_metadata(self, metadata: dict[int, RankGreeting]) -> None:
        self.ranks = [metadata[rank].info for rank in sorted(metadata)]

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        wanted = self.admissions.wanted(request, num_computed_tokens)
        return wanted, bool(wanted)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """All of them, so vLLM zeroes none of the blocks that a handoff fills."""
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.admissions.allocated(request, blocks.blocks)

    def build_connector_meta(self, scheduler_output: Any) -> StepNumber:
        self.steps += 1
        return StepNumber(self.steps)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """A lease holds its blocks by their reference counts, so the request need not linger."""
        return False, None

    # In a rank.

    _rank: Rank

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Asked from vLLM 0.35 on. This keeps the cache one fixed allocation, which NIXL can register."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        unequal = vllm_config.kv_transfer_config.get_from_extra_config("pool_ranks", ())
        return HEAD_MAJOR if unequal and not vllm_config.model_config.use_mla else None

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        grouped = {name for group in self._kv_cache_config.kv_cache_groups for name in group.layer_names}
        # A layer that shares another's cache is registered under both names.
        shared = {id(cache) for name, cache in kv_caches.items() if name in grouped}
        caches = {
            name: cache for name, cache in kv_caches.items() if name in grouped or id(cache) not in shared
        }
        layers = self._vllm_config.compilation_config.static_forward_context
        kernels = {name: _kernel(layers[name], cache) for name, cache in caches.items()}
        # An indexer's or a compressor's cache has no heads.
        heads = {name: getattr(layers[name], "num_kv_heads", 1) for name in caches}
        ranks = self._vllm_config.parallel_config.tensor_parallel_size
        pool_ranks = self._vllm_config.kv_transfer_config.get_from_extra_config("pool_ranks", ())
        shards = math.lcm(ranks, *pool_ranks) // ranks
        self._rank = Rank(caches, kernels, heads, self._kv_cache_config.num_blocks, shards)

    def get_handshake_metadata(self) -> RankGreeting:
        return RankGreeting(self._rank.info)

    def wait_for_save(self) -> None:
        """The one hook that ends every step, with or without a forward pass, and after the drafter's."""
        self._rank.record(self._get_connector_metadata().number)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Handoffs run beside the steps, so no step starts or waits for one."""

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None: ...


def _kernel(layer: Any, cache: torch.Tensor) -> str:
    """Blocks of one shape are packed differently by each back end, and on a CPU by each instruction set."""
    name: str = layer.get_attn_backend().get_name()
    if cache.device.type != "cpu":
        return name
    return f"{name}/{torch.backends.cpu.get_cpu_capability()}{'+AMX' * torch.cpu._is_amx_tile_supported()}"
