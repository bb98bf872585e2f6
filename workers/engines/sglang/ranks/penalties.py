"""Hooks that give `logit_bias` and the penalties the meaning that they have on the other engines.

SGLang puts the bias last and the repetition penalty before it, and leaves the prompt out of that penalty.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.sampling.logit_bias import apply_logit_bias
from sglang.srt.sampling.penalties import _REPETITION
from sglang.srt.utils.device import async_h2d_tensor
from torch import Tensor

EARLIER = "baton_earlier_tokens"
"""On a `Req`: its answer from before it was resumed."""
_PROMPTS = "baton_prompts"


class _Prompts:
    """Which tokens are in the prompt, for each row of SGLang's table of counts."""

    def __init__(self) -> None:
        self.pending: dict[int, Sequence[int]] = {}
        self._table = torch.zeros((0, 0), dtype=torch.bool)

    def table(self, counts: Tensor) -> Tensor:
        """Only while sampling, since that has a stream of its own."""
        if self._table.shape != counts.shape:
            old, self._table = self._table[: len(counts)], torch.zeros_like(counts, dtype=torch.bool)
            if len(old):
                self._table[: len(old)] = old
        for index, prompt in self.pending.items():
            if index < len(counts):  # Otherwise it has ended, and SGLang's table has shrunk.
                tokens = async_h2d_tensor(torch.tensor(list(set(prompt))), counts.device)
                self._table[index].zero_().index_fill_(0, tokens, True)
        self.pending.clear()
        return self._table


def note_history(_: None, pool: Any, reqs: Sequence[Any]) -> None:
    """Penalties count the answer's tokens, also those from before it was resumed."""
    if not hasattr(pool, _PROMPTS):
        setattr(pool, _PROMPTS, _Prompts())
    for native in reqs:
        if native.penalty_index is not None:
            pool.pending_init[native.penalty_index] += getattr(native, EARLIER, ())
            if native.sampling_params.repetition_penalty != 1:
                getattr(pool, _PROMPTS).pending[native.penalty_index] = native.origin_input_ids


def adjust(original: Callable[..., Any], logits: Tensor, info: Any, *, rows: Any = None, **more: Any) -> Any:
    """The bias and the repetition penalty come first. `rows` is set in a step that verifies drafts."""
    if (penalties := info.penalties) is None:
        return original(logits, info, rows=rows, **more)
    apply_logit_bias(logits, info, rows_per_request=1 if rows is None else rows.width)
    if penalties.kinds & _REPETITION and (tables := penalties.pool.live_tables()):
        seen = tables._replace(counts=tables.counts + getattr(penalties.pool, _PROMPTS).table(tables.counts))
        pool = SimpleNamespace(vocab_size=penalties.pool.vocab_size, live_tables=lambda: seen)
        repetition = replace(penalties, pool=pool, kinds=_REPETITION)
        if rows is None:
            repetition.apply(logits)
        else:
            repetition.apply_verify(logits, rows)
    others = replace(penalties, kinds=kinds) if (kinds := penalties.kinds & ~_REPETITION) else None
    return original(logits, replace(info, penalties=others, logit_bias=None), rows=rows, **more)
