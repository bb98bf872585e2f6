"""Cuts a rank's cache into shards, so that pools of unequal tensor parallelism have the same shards.

Shard `i` of `n` holds what rank `i` of a worker of `n` ranks would: a run of KV heads, or, where there are
fewer heads than shards, a head that its neighbours hold too. MLA's cache is one head.
"""

import math

import torch

from workers.api.vllm_options import UnsupportedError

HEAD_MAJOR = "LBHNC"
"""vLLM's name for the layout in which each head of a block is one run of bytes."""


def cut_by_heads(name: str, cache: torch.Tensor, heads: int, blocks: int, shards: int) -> list[torch.Tensor]:
    """The distinct views among a rank's `shards`, of a layer's cache `[blocks, heads, tokens, content]`."""
    if (parts := math.gcd(heads, shards)) == 1:
        return [cache]
    if cache.dim() != 4 or cache.shape[:2] != (blocks, heads) or cache.stride(1) < cache.stride(2):
        raise UnsupportedError(
            f"the pools differ in tensor_parallel_size, but the attention back end does not keep the heads "
            f"of {name} apart within a block; make the sizes equal, or change the back end or block_size"
        )
    return list(cache.chunk(parts, dim=1))
