"""A step's grammar masks in vLLM's form: a row for a request's next token, and one after each draft."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np
import numpy.typing as npt
from vllm.v1.core.sched.output import GrammarOutput

from workers.engines.base.grammar import GrammarError, Matcher

# vLLM 0.32 takes a request's own rows and their count. 0.35 takes the same number for every request.
_PACKED = any(field.name == "num_acceptable_drafts" for field in fields(GrammarOutput))


def step_masks(
    matchers: Mapping[str, Matcher], drafts: Mapping[str, Sequence[int]], most_drafts: int, vocab_size: int
) -> tuple[Any, dict[str, str]]:
    """vLLM's `GrammarOutput`, and why for the requests whose grammar cannot go on. No matcher moves."""
    if not matchers:
        return None, {}
    heights = [1 + (len(drafts.get(name, ())) if _PACKED else most_drafts) for name in matchers]
    masks = np.full((sum(heights), -(-vocab_size // 32)), -1, dtype=np.int32)
    first, acceptable, failures = 0, [], {}
    for (name, matcher), height in zip(matchers.items(), heights, strict=True):
        allowed = 0
        try:
            masks[first] = matcher.bitmask()[: masks.shape[1]]
        except GrammarError as error:
            failures[name] = str(error)
        else:
            for allowed, mask in enumerate(_after_drafts(matcher, masks[first], drafts.get(name, ())), 1):
                masks[first + allowed] = mask[: masks.shape[1]]
        acceptable.append(allowed)
        first += height
    counts = (acceptable,) if _PACKED else ()
    return GrammarOutput(list(matchers), masks, *counts), failures


def _after_drafts(
    matcher: Matcher, mask: npt.NDArray[np.int32], drafts: Sequence[int]
) -> Iterator[npt.NDArray[np.int32]]:
    """As far as the grammar lets the drafts go. A token after that is never sampled, or never delivered."""
    ahead = None
    # If the answer does take this path, its own matcher meets the same error.
    with suppress(GrammarError):
        for token in drafts:
            if token < 0 or not mask[token // 32] >> (token % 32) & 1:
                return
            # A copy, since some grammars cannot be rolled back.
            ahead = ahead or matcher.after(())
            if ahead.advance(token):
                return
            yield (mask := ahead.bitmask())
