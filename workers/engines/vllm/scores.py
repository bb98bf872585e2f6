"""vLLM's prompt logprobs in Baton's terms."""

from typing import Any

from workers.api.request import NOT_FINITE, Finish, Output, Request
from workers.api.scores import PromptScores


def add_prompt_scores(output: Output, request: Request, update: Any) -> None:
    """For a request's first output. A row of vLLM's is the prompt's token, then the best."""
    if output.token is None or not request.scores_prompt:
        return
    tensors, scores = update.new_prompt_logprobs_tensors, PromptScores()
    if tensors is not None:
        tokens, values = tensors.logprob_token_ids.int(), tensors.logprobs.float()
        if values.isnan().any():
            output.token, output.finish, output.error = None, Finish.ERROR, NOT_FINITE
            return
        columns = values[:, 0], tensors.selected_token_ranks.int(), tokens[:, 1:], values[:, 1:]
        scores.extend(*(column.numpy().tobytes() for column in columns))
    if len(scores.logprobs) == len(request.prompt) - 1:
        output.prompt_scores = scores
    else:
        # It gives them once, and a preemption can drop that step's results.
        output.token, output.finish, output.error = None, Finish.ERROR, "vLLM did not score the whole prompt"
