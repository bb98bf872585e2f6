"""The probes, and how far apart two answers to one are."""

import math
from collections.abc import Sequence
from hashlib import blake2b

from transfer.rpc.tracing import PROBE_TENANT
from workers.api.request import NOT_FINITE, Output, Request, Sampling

Answer = Sequence[Output]

PROBES = 3
"""Rounding can flip a near-tie among experts or in an indexer's top-k for one prompt, but hardly for all."""
_PROMPT_TOKENS = 20
_ANSWER_TOKENS = 2
"""One comes from the kernels for prompts, and one from those for decoding."""
_BEST = 8
_FORCED_TOKEN = 42
"""Every answer is made of it, so that a near-tie between two tokens changes nothing that follows."""
_SALT = b"\xff"
"""No user has it and probes cache nothing, so each is computed afresh."""


def probe(number: int, max_length: int) -> Request:
    """Its id names its prompt, so that answers to different ones are never compared."""
    length = min(_PROMPT_TOKENS, max_length // 2)
    # Ids that every vocabulary has.
    prompt = [3 + byte % 125 for byte in blake2b(bytes([number]), digest_size=length).digest()]
    return Request(
        f"probe-{blake2b(bytes(prompt), digest_size=4).hexdigest()}",
        prompt,
        _ANSWER_TOKENS,
        Sampling(temperature=0, logit_bias={_FORCED_TOKEN: 1e4}, logprobs=_BEST),
        salt=_SALT,
        tenant=PROBE_TENANT,
    )


def is_broken(answer: Answer) -> bool:
    """The torch engine ends such an answer with an error. vLLM goes on, with logprobs that are NaN."""
    return any(
        output.error == NOT_FINITE or (output.logprob is not None and not math.isfinite(output.logprob))
        for output in answer
    )


def distance(one: Answer, other: Answer) -> float:
    """The largest difference that the two show in any token's logprob."""
    if is_broken(one) or is_broken(other) or len(one) != len(other):
        return math.inf
    return max(max(_lead(a, b), _lead(b, a)) for a, b in zip(one, other, strict=True))


def _lead(one: Output, other: Output) -> float:
    """A token that is not among the other's best is at most as likely there as the last of them."""
    theirs = dict(other.top_logprobs)
    last = min(theirs.values(), default=-math.inf)
    leads = [logprob - theirs.get(token, last) for token, logprob in one.top_logprobs]
    return max([(one.logprob or 0.0) - (other.logprob or 0.0), *leads])
