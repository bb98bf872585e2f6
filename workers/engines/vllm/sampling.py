"""A request in vLLM's terms, such that any worker can resume it, and vLLM's logprobs in Baton's."""

import math
from collections.abc import Sequence
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request as VllmRequest

from transfer.pages.reservations import PrefillJob
from workers.api.request import Output, Request, Sampling

EXTRA_ARGUMENT = "baton"
_MOST_BIASED_TOKENS = 1024
"""The size of a table in the V2 model runner, which does not survive its overflow."""


def uses_v1_runner(vllm_config: Any) -> bool:
    """vLLM 0.35 has only the V2 runner, and no such setting."""
    return not getattr(vllm_config, "use_v2_model_runner", True)


class Translator:
    """vLLM's V2 model runner keys each draw by seed and position, and takes an answer so far.

    Its V1 runner does neither, so there `v1_sampler` picks the token and vLLM is told to be greedy.
    """

    def __init__(self, hasher: Any, vocab_size: int, v1_runner: bool) -> None:
        self._hasher = hasher
        self._vocab_size = vocab_size
        self._v1_runner = v1_runner

    def request(self, name: str, request: Request) -> Any:
        """Raises `ValueError` for settings that vLLM does not take."""
        if (biased := len(request.sampling.logit_bias)) > _MOST_BIASED_TOKENS:
            raise ValueError(f"logit_bias has {biased} tokens, and vLLM takes {_MOST_BIASED_TOKENS} at most")
        try:
            return self._translate(name, request)
        except VLLMValidationError as error:
            raise ValueError(str(error)) from error

    def _translate(self, name: str, request: Request) -> Any:
        sampling = request.sampling
        logprobs = None if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size)
        scored = min(request.prompt_logprobs or 0, self._vocab_size) if request.scores_prompt else None
        if self._v1_runner:
            params = SamplingParams(
                temperature=0,
                max_tokens=request.max_tokens - len(request.generated),
                logprobs=logprobs,
                prompt_logprobs=scored,
                extra_args=None if _is_plain(sampling) else {EXTRA_ARGUMENT: (sampling, len(request.prompt))},
            )
            tokens = [*request.prompt, *request.generated]
            return self._native(name, tokens, params, request.salt)
        params = SamplingParams(
            temperature=sampling.temperature,
            top_k=min(sampling.top_k, self._vocab_size),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=dict(sampling.logit_bias) or None,
            # One seed in a batch keeps all of it from vLLM's fused sampler.
            seed=None if sampling.unseeded else sampling.seed % 2**63,
            max_tokens=request.max_tokens,
            logprobs=logprobs,
            prompt_logprobs=scored,
        )
        translated = self._native(name, request.prompt, params, request.salt)
        translated.append_output_token_ids(list(request.generated))
        # vLLM asserts that a first admission, which it counts there, finds no more cached than the prompt.
        translated.take_prefill_stats()
        return translated

    def job(self, name: str, job: PrefillJob) -> Any:
        """vLLM always samples, and the token is dropped. But a drafter computes its last entry from it."""
        forced = None if job.next_token is None else [job.next_token]
        params = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=forced)
        return self._native(name, job.prefix.tokens, params, job.prefix.salt)

    def _native(self, name: str, tokens: Sequence[int], params: Any, salt: bytes) -> Any:
        return VllmRequest(
            request_id=name,
            prompt_token_ids=list(tokens),
            sampling_params=params,
            pooling_params=None,
            cache_salt=salt.hex() or None,
            block_hasher=self._hasher,
        )


def add_logprobs(output: Output, logprobs: Any, row: int, count: int) -> None:
    """vLLM's row is the sampled token, then as many of the best as any request in the batch asked for."""
    tokens, values = logprobs.logprob_token_ids[row].tolist(), logprobs.logprobs[row].tolist()
    output.logprob = values[0]
    best = zip(tokens[1 : count + 1], values[1 : count + 1], strict=True)
    output.top_logprobs = [(token, value) for token, value in best if math.isfinite(value)]


def _is_plain(sampling: Sampling) -> bool:
    changes = sampling.temperature, sampling.presence_penalty, sampling.frequency_penalty, sampling.logit_bias
    return not any(changes) and sampling.repetition_penalty == 1
