"""OpenAI's Completions."""

from typing import Any

from orchestrator.api.fields import Fields
from orchestrator.api.job import Job, RawPrompts
from orchestrator.api.requests.common import MAX_CHOICES, MAX_LOGPROBS, read_options, token_ids

_DEFAULT_MAX_TOKENS = 16


def job(body: Fields, vocab_size: int) -> Job:
    n = body.integer("n", 1, MAX_CHOICES) or 1
    body.refuse(
        {
            "echo": False,
            "suffix": "",
            "best_of": n,
            "prompt_embeds": None,
            "response_format": {"type": "text"},
        }
    )
    options = read_options(
        body,
        vocab_size,
        max_tokens=body.integer("max_tokens", 1)
        or body.integer("max_completion_tokens", 1)
        or _DEFAULT_MAX_TOKENS,
        n=n,
        logprobs=None if body.raw.get("logprobs") is False else body.integer("logprobs", 0, MAX_LOGPROBS),
    )
    return Job(_prompts(body, vocab_size, n), options, body.flag("add_special_tokens", True))


def _prompts(body: Fields, vocab_size: int, n: int) -> RawPrompts:
    value = body.require("prompt", object)
    batch: list[Any] = (
        value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    )
    if len(batch) * n > MAX_CHOICES:
        body.fail("prompt", f"and `n` may ask for at most {MAX_CHOICES} choices in all")
    if not all(isinstance(prompt, str | list) for prompt in batch):
        body.fail("prompt", "must be a string, an array of token ids, or an array of either")
    return [p if isinstance(p, str) else token_ids(body, "prompt", p, vocab_size) for p in batch]
