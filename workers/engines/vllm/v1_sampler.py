"""Baton's sampler as a logits processor of vLLM's V1 model runner, which 0.32 uses where Triton is absent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from workers.api.request import Request
from workers.engines.base.sampler import Sampler, sample
from workers.engines.vllm.sampling import EXTRA_ARGUMENT


class V1Sampler(AdapterLogitsProcessor):  # type: ignore[misc]
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        if not params.extra_args:
            return None
        sampling, prompt_length = params.extra_args[EXTRA_ARGUMENT]
        sampler: Sampler | None = None

        def pick(given: list[int], sampled: list[int], logits: torch.Tensor) -> torch.Tensor:
            nonlocal sampler
            # vLLM drops the tokens that it samples in mid-prompt, and then the state is one ahead.
            if sampler is None or prompt_length + len(sampler.generated) != len(given) + len(sampled):
                prompt, generated = given[:prompt_length], given[prompt_length:] + sampled
                settings = replace(sampling, logprobs=None)
                sampler = Sampler(Request("", prompt, params.max_tokens, settings, generated=generated))
            (output,) = sample(logits[None], [sampler])
            if output.token is not None:
                logits.fill_(-torch.inf)[output.token] = 0
            return logits

        return pick


def use_v1_sampler(vllm_config: Any) -> None:
    """Before vLLM starts. With a drafter, `add_v1_sampler` must follow."""
    if not (speculation := vllm_config.speculative_config):
        vllm_config.model_config.logits_processors = [f"{__name__}:V1Sampler"]
        return
    # A step scheduled ahead would show the sampler placeholders for the tokens so far.
    vllm_config.scheduler_config.async_scheduling = False
    # Without such a table, vLLM pads a request's first step with drafts, which the sampler would not see.
    speculation.num_speculative_tokens_per_batch_size = speculation.num_speculative_tokens_per_batch_size or [
        (1, vllm_config.scheduler_config.max_num_seqs, speculation.num_speculative_tokens)
    ]


def add_v1_sampler(worker: Any) -> None:
    """In each rank. vLLM loads no processor beside a drafter, since it runs none on drafts."""
    processors = worker.model_runner.input_batch.logitsprocs
    processors.non_argmax_invariant.append(V1Sampler(worker.vllm_config, worker.device, False))
