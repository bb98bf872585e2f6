"""From logits to tokens. A draw depends on the request, its position and its logits, and on nothing else."""

import struct
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from workers.api.request import NOT_FINITE, Finish, Output, Request, Sampling
from workers.engines.base.grammar import GrammarError, Matcher
from workers.engines.base.tensors import to_device

# Probabilities are summed as integers, which gives the same total in any order.
_UNIT = 2.0**40
_LARGEST = 1e30
_COLDEST = 1e-6


class Sampler:
    """One request's sampling state, all of which follows from the request and its tokens so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.generated = list(request.generated)
        self.matcher: Matcher | None = None
        self.failure = ""
        self._counts: Tensor | None = None
        self._in_prompt: Tensor | None = None
        self._bias: tuple[Tensor, Tensor] | None = None

    def uniform(self) -> float:
        position = len(self.request.prompt) + len(self.generated)
        key = struct.pack("<QQ", self.request.sampling.seed % 2**64, position)
        return (int.from_bytes(blake2b(key, digest_size=8).digest()) >> 11) / 2**53

    def adjust(self, logits: Tensor) -> None:
        """Apply bias and penalties to one row, in place."""
        sampling, device = self.request.sampling, logits.device
        if bias := sampling.logit_bias:
            self._bias = self._bias or (
                to_device([*bias], device),
                to_device([*bias.values()], device, np.float32),
            )
            logits.index_add_(0, *self._bias)
        if (penalty := sampling.repetition_penalty) != 1:
            if self._in_prompt is None:
                self._in_prompt = _count(self.request.prompt, logits) > 0
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty).clamp_(-_LARGEST, _LARGEST)
            logits.copy_(lowered.where(self._in_prompt | (self._counted(logits) > 0), logits))
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = self._counted(logits)
            logits -= counts * sampling.frequency_penalty + counts.sign() * sampling.presence_penalty

    def _counted(self, logits: Tensor) -> Tensor:
        if self._counts is None:
            self._counts = _count(self.generated, logits)
        return self._counts

    def constrain(self, logits: Tensor) -> Tensor | None:
        """Mask one row, in place. Under a grammar, return whether that removed the best token."""
        if self.matcher is None or not self.matcher.may_forbid():
            return None
        try:
            forbidden = to_device(self.matcher.forbidden()[: len(logits)], logits.device, np.bool_)
        except GrammarError as error:
            self.failure = str(error)
            return None
        overruled = forbidden.gather(0, logits.argmax(0, keepdim=True))
        logits.masked_fill_(forbidden, -torch.inf)
        return None if self.request.grammar is None else overruled

    def accept(self, token: int) -> Output:
        request = self.request
        try:
            complete = not self.failure and self.matcher is not None and self.matcher.advance(token)
        except GrammarError as error:
            self.failure = str(error)
        if self.failure:
            return Output(request.id, None, Finish.INVALID, error=self.failure)
        self.generated.append(token)
        if self._counts is not None:
            self._counts[token].add_(1)
        if complete or token in request.stop_tokens:
            return Output(request.id, token, Finish.STOP)
        return Output(request.id, token, Finish.LENGTH if len(self.generated) >= request.max_tokens else None)


def _count(tokens: Sequence[int], like: Tensor) -> Tensor:
    return to_device(
        np.bincount(np.asarray(tokens, dtype=np.int64), minlength=len(like)), like.device, np.float32
    )


def sample(logits: Tensor, samplers: Sequence[Sampler]) -> list[Output]:
    """Draw a token for each row, changing `logits`. Waits for the device only once all is queued."""
    sound = logits.amax(-1).isfinite()
    rows = logits.unbind()
    logprobs, overruled = {}, {}
    for i, (row, sampler) in enumerate(zip(rows, samplers, strict=True)):
        if sampler.request.sampling.logprobs is not None:
            logprobs[i] = row.log_softmax(0)
        sampler.adjust(row)
        if (flag := sampler.constrain(row)) is not None:
            overruled[i] = flag
    tokens = _argmax(logits)
    sound &= logits.gather(1, tokens[:, None])[:, 0].isfinite()
    if drawn := [i for i, sampler in enumerate(samplers) if sampler.request.sampling.temperature > 0]:
        # Row by row, a CPU keeps the temporaries in its cache.
        for group in [drawn] if logits.is_cuda else [[i] for i in drawn]:
            index = to_device(group, logits.device)
            tokens[index] = _draw(logits.index_select(0, index), [samplers[i] for i in group])
    reports = {
        i: (
            row.gather(0, tokens[i : i + 1]),
            *row.topk(min(samplers[i].request.sampling.logprobs or 0, len(row))),
        )
        for i, row in logprobs.items()
    }

    outputs = []
    for i, (sampler, token) in enumerate(zip(samplers, tokens.where(sound, -1).tolist(), strict=True)):
        if token < 0:
            outputs.append(Output(sampler.request.id, None, Finish.ERROR, error=NOT_FINITE))
            continue
        outputs.append(output := sampler.accept(token))
        output.overruled = i in overruled and bool(overruled[i])
        if i in reports:
            (output.logprob,), values, ids = (part.tolist() for part in reports[i])
            output.top_logprobs = list(zip(ids, values, strict=True))
    return outputs


def _draw(logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """Invert each row's distribution at its own uniform number. Tokens that tie at a cut-off all stay."""
    size = logits.shape[1]
    settings = [sampler.request.sampling for sampler in samplers]
    columns = [
        (max(s.temperature, _COLDEST), s.top_k if 0 < s.top_k < size else size, s.top_p, sampler.uniform())
        for s, sampler in zip(settings, samplers, strict=True)
    ]
    temperature, top_k, top_p, uniform = to_device(columns, logits.device, np.float64).split(1, dim=1)
    odds = (
        (logits - logits.amax(-1, keepdim=True)).div_(temperature.float()).exp_().nan_to_num_(0).mul_(_UNIT)
    )
    if any(s.min_p for s in settings):
        odds.mul_(odds >= to_device([[s.min_p * _UNIT] for s in settings], logits.device, np.float32))
    if any(s.top_k > 0 or s.top_p < 1 for s in settings):
        ranked = odds.sort(descending=True).values if odds.is_cuda else _rank_best(odds, *settings)
        sums = ranked.long().cumsum_(-1)
        last = top_k.long() - 1
        total = sums.gather(1, last)
        enough = torch.where(top_p < 1, (total * top_p).ceil().long(), total)
        odds.mul_(odds >= ranked.gather(1, torch.searchsorted(sums, enough).minimum(last)))
    sums = odds.long().cumsum_(-1)
    total = sums[:, -1:]
    point = (total * uniform).long().minimum(total - 1)
    return torch.searchsorted(sums, point, right=True)[:, 0].clamp_(max=size - 1)


# On a CPU, numpy's versions of these two are vectorised and torch's are not.


def _argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(-1))


def _rank_best(odds: Tensor, sampling: Sampling) -> Tensor:
    """One row, descending as far as its cut-off can lie. The rest follow in any order."""
    (row,) = odds.numpy()
    if 0 < sampling.top_k < len(row):
        depth = sampling.top_k
    else:
        # Together, those below this hold less than top-p leaves out.
        depth = max(1, int(np.count_nonzero(row >= (1 - sampling.top_p) * row.mean() / 2)))
    ranked = np.partition(-row, depth - 1)
    ranked[:depth].sort()
    return torch.from_numpy(-ranked[None])
