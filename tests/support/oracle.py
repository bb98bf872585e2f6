"""What transformers answers, in float32."""

import sys
from functools import lru_cache, partial

import pytest
import torch


@lru_cache(maxsize=4)
def load(model):
    from transformers import AutoModelForCausalLM

    from workers.checkpoint.files import locate

    loaded = AutoModelForCausalLM.from_pretrained(locate(model, weights=True).path, dtype=torch.float32)
    module = sys.modules[type(loaded).__module__]
    if hasattr(module, "select_topk_indices"):
        # DeepSeek's indexers: break ties by position, as the engine does.
        module.select_topk_indices = partial(module.select_topk_indices, deterministic=True)
    return loaded.eval()


@torch.inference_mode()
def greedy(model, prompt, count):
    """`count` greedy tokens, past any end of sequence, and their logprobs."""
    tokens, logprobs, cache, new = [], [], None, list(prompt)
    for _ in range(count):
        result = load(str(model))(torch.tensor([new]), cache=cache, use_cache=True, logits_to_keep=1)
        logprob, token = result.logits[0, -1].log_softmax(0).max(0)
        tokens.append(token.item())
        logprobs.append(logprob.item())
        cache, new = result.past_key_values, tokens[-1:]
    return tokens, logprobs


@torch.inference_mode()
def distributions(model, prompt, answer):
    """The logprobs `[len(answer), vocabulary]` before each token of an answer, from one pass."""
    tokens = torch.tensor([[*prompt, *answer[:-1]]])
    return load(str(model))(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0].log_softmax(-1)


@torch.inference_mode()
def assert_penalized(model, request, tokens):
    """Check a greedy answer against the documented order of the bias and the penalties."""
    sampling, given = request.sampling, torch.tensor([[*request.prompt, *tokens[:-1]]])
    rows = load(str(model))(given, use_cache=False, logits_to_keep=len(tokens)).logits[0]
    for at, row in enumerate(rows):
        for token, bias in sampling.logit_bias.items():
            row[token] += bias
        for token in {*request.prompt, *tokens[:at]}:
            row[token] *= sampling.repetition_penalty ** (1 if row[token] < 0 else -1)
        for token in set(tokens[:at]):
            row[token] -= sampling.presence_penalty + sampling.frequency_penalty * tokens[:at].count(token)
    assert list(tokens) == rows.argmax(-1).tolist()


def assert_greedy(model, prompt, tokens, logprobs):
    """Check an answer against `greedy`'s, at the cost of one pass."""
    expected_logprobs, expected_tokens = distributions(model, prompt, tokens).max(-1)
    assert list(tokens) == expected_tokens.tolist()
    assert list(logprobs) == pytest.approx(expected_logprobs.tolist(), abs=1e-3)
