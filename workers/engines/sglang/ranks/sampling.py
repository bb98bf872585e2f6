"""A request in SGLang's terms, and the hooks that keep its draws and logprobs the same wherever it runs."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from sglang.srt.disaggregation.mode import FAKE_BOOTSTRAP_HOST
from sglang.srt.layers import sampler
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import SamplingParams
from torch import Tensor

from workers.engines.sglang.messages import Submit
from workers.engines.sglang.ranks.penalties import EARLIER

_Words = npt.NDArray[np.uint32]


def request_id(room: int) -> str:
    """All of one length, since SGLang aborts every request whose id starts with the given one."""
    return f"{room:016x}"


def translate(submit: Submit, mode: str, vocab_size: int) -> Any:
    """An answer so far becomes a part of the prompt. `mode` is SGLang's disaggregation mode."""
    request, sampling = submit.request, submit.request.sampling
    seed = sampling.seed % 2**63
    params = SamplingParams(
        max_new_tokens=submit.max_tokens,
        stop_token_ids=set(request.stop_tokens),
        temperature=sampling.temperature,
        top_k=min(sampling.top_k, vocab_size) or -1,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias={str(token): bias for token, bias in sampling.logit_bias.items()} or None,
        # One seed in a batch keeps all of it from SGLang's fused sampler.
        sampling_seed=None if sampling.unseeded else seed,
    )
    params.normalize(None)
    # Without a host, a prefill server answers by itself. With the fake one, a decode server makes do.
    host = "baton" if submit.handoff else FAKE_BOOTSTRAP_HOST if mode == "decode" else None
    return TokenizedGenerateReqInput(
        rid=request_id(submit.room),
        input_text=None,
        input_ids=array("q", [*request.prompt, *request.generated]),
        input_embeds=None,
        mm_inputs=None,
        token_type_ids=None,
        sampling_params=params,
        return_logprob=sampling.logprobs is not None,
        logprob_start_len=-1,
        top_logprobs_num=min(sampling.logprobs or 0, vocab_size),
        token_ids_logprob=None,
        stream=True,
        bootstrap_host=host,
        bootstrap_room=submit.room if host else None,
        extra_key=submit.cache_key,
        filler_seed=seed,
    )


def adapt(native: Any, submit: Submit) -> None:
    """What SGLang's `Req` must know, and its input has no field for."""
    native.eos_token_ids = None  # The request's stop tokens have those, unless it ignores them.
    setattr(native, EARLIER, submit.request.generated)


def sample(original: Callable[..., Tensor], pipeline: Any, output: Any, batch: Any, **more: Any) -> Tensor:
    """Logprobs are the model's own. SGLang's would include penalties, bias and masks."""
    if not (batch.return_logprob and batch.sampling_info.facts.edits_logits):
        return original(pipeline, output, batch, **more)
    logprobs = output.next_token_logits.log_softmax(-1)
    tokens = original(pipeline, output, batch, **more)
    processor = pipeline.sampler.output_logprob_processor
    found = processor.compute_logprobs(logprobs, batch.top_logprobs_nums, batch.token_ids_logprobs, tokens)
    found.write_output_to(output)
    return tokens


def adjust_a_copy(original: Callable[..., Any], step: Any, logits: Tensor, **more: Any) -> Any:
    """The same for a step that verifies drafts, which takes its logprobs from `logits` afterwards."""
    return original(step, logits.clone() if step.batch.return_logprob else logits, **more)


def draw_after_cuts(
    original: Callable[..., Tensor],
    probs: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    need_min_p: bool,
    seeds: Tensor | None,
    positions: Tensor,
    **more: Any,
) -> Tensor:
    """SGLang gives out a seed's noise by token, but by rank once any request in the batch has a cut-off.

    A seeded answer would change with its neighbours, so here it is always by token.
    """
    if seeds is None:
        return original(probs, top_ks, top_ps, min_ps, need_min_p, seeds, positions, **more)
    ranked, tokens = probs.sort(dim=-1, descending=True)
    # Rounding can take a running sum past 1, which must cut nothing from a request that has no top-p.
    sampler.top_k_top_p_min_p_filter_sorted_probs_torch(
        ranked, top_ks, top_ps.where(top_ps < 1, 2), min_ps, need_min_p
    )
    kept = torch.empty_like(probs).scatter_(1, tokens, ranked)
    drawn: Tensor = sampler.sampling_from_probs_torch(kept, seeds, positions)
    return drawn


def hash_draws(original: Callable[..., Tensor], seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """MurmurHash3 of each seed, position and token. On a CPU, SGLang needs a kernel that no wheel has."""
    if not seeds.is_cpu:
        return original(seeds, positions, tokens)
    halves = seeds.contiguous().numpy().view(np.uint32).reshape(-1, 2)
    state = np.zeros((len(halves), 1), dtype=np.uint32)
    for block in (halves[:, :1], halves[:, 1:], positions.numpy()[:, None], tokens.numpy()[None]):
        word = _rotate(block.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = _rotate(state ^ word, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(16)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> np.uint32(shift)) * np.uint32(factor)
    return torch.from_numpy(state)


def _rotate(words: _Words, bits: int) -> _Words:
    return words << np.uint32(bits) | words >> np.uint32(32 - bits)
