"""What makes a request or a job unservable, on any engine."""

from collections.abc import Collection

from workers.api.request import Request


def request_problem(request: Request, max_length: int, vocab_size: int) -> str | None:
    if not request.prompt:
        return "the prompt is empty"
    if len(request.generated) >= request.max_tokens:
        return f"max_tokens is {request.max_tokens}, which leaves no token to generate"
    ids = [*request.prompt, *request.generated, *request.sampling.logit_bias]
    if request.thinking_budget:
        ids += request.thinking_budget.closing_tokens
    return token_problem(ids, len(request.prompt) + len(request.generated), max_length, vocab_size)


def token_problem(ids: Collection[int], length: int, max_length: int, vocab_size: int) -> str | None:
    if length >= max_length:
        return f"{length} tokens leave no room for an answer: this worker holds at most {max_length}"
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            return f"token id {token} is outside the model's vocabulary of {vocab_size}"
    return None
