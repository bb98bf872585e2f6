"""Requests that reach the kernels which vLLM and SGLang compile on first use.

vLLM's own warm-up has only short prompts and no seeds, and `enforce_eager` turns it off. SGLang's is part
of its HTTP server.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from transfer.rpc.tracing import PROBE_TENANT
from workers.api.request import Request, Sampling

_GREEDY = Sampling(temperature=0)
_CUTS = [Sampling(top_p=0.9), Sampling(top_k=20), Sampling(top_k=20, top_p=0.9)]
_ALL_ELSE = Sampling(0.7, frequency_penalty=0.1, logit_bias={3: 1.0}, logprobs=5, min_p=0.01, unseeded=True)
_GRAMMAR = "start: /[a-z]+/"
_ANSWER_TOKENS = 3
"""One comes from the prompt's step and one from decoding. A drafter's first drafts are checked by then."""
_SHORT_PROMPT = 8
_WIDE_BATCH = 8


def warm_up_batches(max_length: int, step_tokens: int) -> Sequence[Sequence[Request]]:
    """Like probes, they are neither cached nor counted."""
    numbers = itertools.count()

    def request(sampling: Sampling, length: int = _SHORT_PROMPT, grammar: str | None = None) -> Request:
        # Ids that every vocabulary has.
        prompt = [3 + at * 37 % 125 for at in range(max(1, min(length, max_length - _ANSWER_TOKENS)))]
        id = f"warm-up-{next(numbers)}"
        return Request(id, prompt, _ANSWER_TOKENS, sampling, grammar=grammar, tenant=PROBE_TENANT)

    # Kernels are chosen by the size of the step. The longest prompt has a second chunk.
    lengths = [4**power for power in range(2, step_tokens.bit_length()) if 4**power < step_tokens]
    lengths.append(step_tokens + step_tokens // 4)
    # A seed, or a greedy request beside it, sends a request to another sampler.
    cuts = [replace(cut, unseeded=unseeded) for cut in _CUTS for unseeded in (False, True)]
    return [
        *([request(_GREEDY, length)] for length in lengths),
        *([replace(request(cut), max_tokens=1)] for cut in cuts),
        [request(_ALL_ELSE)],
        [request(_GREEDY, grammar=_GRAMMAR)],
        [request(_GREEDY, _SHORT_PROMPT + more) for more in range(_WIDE_BATCH)],
    ]
