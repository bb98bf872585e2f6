"""V4's attention: a window of recent tokens, and in most layers compressed entries for all earlier ones."""

import torch
from torch import Tensor

from workers.engines.torch.layers.ops import rms_norm
from workers.engines.torch.models.deepseek.arithmetic import attend, fixed_softmax, fixed_sum, rotate_last
from workers.engines.torch.models.deepseek.checkpoint import ModuleWeights
from workers.engines.torch.models.deepseek.pages import Keys
from workers.engines.torch.models.deepseek.v4.config import HEAVY, SPARSE, V4Config
from workers.engines.torch.models.deepseek.v4.state import Groups, State


class _Compressor:
    """Pools each group of tokens into one entry, channel by channel, under a softmax of their gates."""

    def __init__(
        self, weights: ModuleWeights, config: V4Config, layer: int, width: int, *, overlaps: bool
    ) -> None:
        self._layer, self._overlaps = layer, overlaps
        ratio = config.compress_rate_csa if overlaps else config.compress_rate_hca
        weights.require_shape("ape", ratio, 2 * width if overlaps else width)
        self._project = weights.linear("wkv", "wgate")
        self._norm = weights.in_float32().norm("norm", config.rms_norm_eps)
        bias = weights.tensor("ape")
        self._bias = torch.cat(bias.chunk(2, 1)) if overlaps else bias

    def __call__(self, x: Tensor, groups: Groups) -> None:
        groups.tail.write(self._layer, groups.token_slots, self._project(x))
        if not groups.completed:
            return
        members = groups.tail.read(self._layer, groups.members.slots).unflatten(2, (2, -1))
        if self._overlaps:
            # The group before lends the first half of its channels, and this group the second.
            before, own = members.chunk(2, 1)
            members = torch.cat([before.chunk(2, 3)[0], own.chunk(2, 3)[1]], 1)
        values, gates = members.unbind(2)
        absent = groups.members.hidden[..., None]
        shares = fixed_softmax((gates + self._bias).masked_fill_(absent, -torch.inf), 1)
        pooled = fixed_sum(values.masked_fill(absent, 0) * shares, 1)[:, 0]
        groups.entries.write(self._layer, groups.entry_slots, rotate_last(self._norm(pooled), groups.angles))


class _HeavyKeys:
    """Every entry so far."""

    def __init__(self, weights: ModuleWeights, config: V4Config, layer: int) -> None:
        self._layer = layer
        self._compress = _Compressor(
            weights.under("compressor."), config, layer, config.head_dim, overlaps=False
        )

    def __call__(self, x: Tensor, query_latent: Tensor, state: State) -> Keys:
        self._compress(x, state.heavy)
        return Keys(state.heavy.entries, self._layer, state.all_heavy)


class _SparseKeys:
    """The entries that the indexer picks."""

    def __init__(self, weights: ModuleWeights, config: V4Config, layer: int) -> None:
        self._layer, self._heads = layer, config.index_n_heads
        indexer, width = weights.under("indexer."), config.index_head_dim
        indexer.require_shape("wq_b.weight", self._heads * width, config.q_lora_rank)
        self._compress = _Compressor(
            weights.under("compressor."), config, layer, config.head_dim, overlaps=True
        )
        self._compress_index = _Compressor(indexer.under("compressor."), config, layer, width, overlaps=True)
        self._query = indexer.linear("wq_b")
        self._head_weights = indexer.in_float32().linear("weights_proj")

    def __call__(self, x: Tensor, query_latent: Tensor, state: State) -> Keys:
        self._compress(x, state.sparse)
        self._compress_index(x, state.index)
        if state.search.needed:
            queries = rotate_last(
                self._query(query_latent).unflatten(1, (self._heads, -1)), state.scaled_angles
            )
            chosen = state.search.top(self._layer, queries, self._head_weights(x.float()))
        else:
            chosen = state.search.everything()
        return Keys(state.sparse.entries, self._layer, chosen)


class Attention:
    def __init__(self, weights: ModuleWeights, config: V4Config, layer: int) -> None:
        self._config, self._layer, self._options = config, layer, weights.options
        self._down, self._query = weights.linear("wq_a", "wkv"), weights.linear("wq_b")
        self._query_norm = weights.norm("q_norm", config.rms_norm_eps)
        self._key_norm = weights.in_float32().norm("norm", config.rms_norm_eps)
        self._sinks = weights.tensor("attn_sink")
        self._out_groups = weights.grouped(weights["wo_a.weight"].unflatten(0, (config.o_groups, -1)))
        self._out = weights.linear("wo_b")
        self._older: _SparseKeys | _HeavyKeys | None = None
        if (kind := config.layer_types[layer]) in (SPARSE, HEAVY):
            # Its planes hold only the layers of its kind.
            place = config.layer_types[:layer].count(kind)
            self._older = (_SparseKeys if kind == SPARSE else _HeavyKeys)(weights, config, place)

    def __call__(self, x: Tensor, state: State) -> Tensor:
        c = self._config
        cos, sin = angles = state.plain_angles if self._older is None else state.scaled_angles
        query_latent, keys = self._down(x).split([c.q_lora_rank, c.head_dim], 1)
        state.window.write(self._layer, state.window_slots, rotate_last(self._key_norm(keys), angles))

        query_latent = self._query_norm(query_latent)
        heads = self._query(query_latent).float().unflatten(1, (c.num_attention_heads, -1))
        heads = rms_norm(heads, None, c.rms_norm_eps, self._options.kernels)
        queries = rotate_last(heads, angles) * c.head_dim**-0.5
        older = [] if self._older is None else [self._older(x, query_latent, state)]
        sources = [Keys(state.window, self._layer, state.recent), *older]
        # The values are the rotated keys, so the result is turned back by the query's position.
        mixed = rotate_last(attend(queries, sources, self._sinks, self._options), (cos, -sin))
        return self._out(self._out_groups(mixed.to(x.dtype).view(len(x), c.o_groups, -1)).flatten(1))
