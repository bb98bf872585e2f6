"""When each KV page was last written, which tells a page from the prefix cache from a new one."""

from typing import Any

import torch


class Writes:
    """Kept on the device, so that noting a step does not wait for it."""

    def __init__(self, pages: int, page_tokens: int, device: torch.device) -> None:
        self._page_tokens = page_tokens
        self._steps = torch.zeros(pages, dtype=torch.int64, device=device)
        self._step = 0

    def note_step(self, slots: torch.Tensor) -> None:
        """`slots` are the places of its tokens in the pool."""
        self._step += 1
        self._steps.index_fill_(0, slots.long() // self._page_tokens, self._step)

    def last_steps(self, pages: Any) -> list[int]:
        return self._steps[torch.as_tensor(pages, dtype=torch.int64, device=self._steps.device)].tolist()
