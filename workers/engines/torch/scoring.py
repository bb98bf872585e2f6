"""Scores a prompt's tokens chunk by chunk, so that only one step's logits exist at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.api.request import Request
from workers.api.scores import PromptScores
from workers.engines.base.tensors import to_device


class PromptScorer:
    def __init__(self, request: Request) -> None:
        self.scores = PromptScores()
        self.is_sound = True
        self._prompt, self._best = request.prompt, request.prompt_logprobs or 0

    def targets(self, start: int, end: int) -> Sequence[int]:
        """The prompt's tokens that the positions from `start` to `end` predict."""
        return self._prompt[start + 1 : end + 1]

    def add(self, start: int, logits: Tensor) -> None:
        """Score the next chunk, given a row for each of its targets."""
        assert start == len(self.scores.logprobs)
        logprobs = logits.log_softmax(-1)
        targets = to_device(self.targets(start, start + len(logits)), logits.device)
        own = logprobs.gather(1, targets[:, None])
        ranks = (logprobs >= own).sum(-1, dtype=torch.int32)
        values, tokens = logprobs.topk(min(self._best, logits.shape[1]))
        self.is_sound &= not own.isnan().any()
        self.scores.extend(*(part.cpu().numpy().tobytes() for part in (own, ranks, tokens.int(), values)))
