"""SGLang's outputs in Baton's terms."""

import math
from http import HTTPStatus
from typing import Any

from workers.api.request import NOT_FINITE, Finish, Output, Request


def read_row(batch: Any, row: int, request: Request, native: Any) -> list[Output]:
    """One request's part of a `BatchTokenIDOutput`. `native` is SGLang's `Req`."""
    reason = batch.finished_reasons[row]
    if reason and reason["type"] == "abort":
        return [failure(request, native, reason)]
    outputs: list[Output] = []
    for at, token in enumerate(
        batch.output_ids_flat[batch.output_ids_offsets[row] : batch.output_ids_offsets[row + 1]]
    ):
        output = Output(request.id, token, cached_tokens=native.cached_tokens)
        if request.sampling.logprobs is not None:
            output.logprob = batch.output_token_logprobs_val[row][at]
            if math.isnan(output.logprob):
                return [*outputs, Output(request.id, None, Finish.ERROR, error=NOT_FINITE)]
            if request.sampling.logprobs:
                best = zip(
                    batch.output_top_logprobs_idx[row][at],
                    batch.output_top_logprobs_val[row][at],
                    strict=True,
                )
                output.top_logprobs = [(other, value) for other, value in best if math.isfinite(value)]
        outputs.append(output)
    if reason:
        stops = outputs and outputs[-1].token in request.stop_tokens
        if stops or (outputs and native.grammar and native.grammar.is_terminated()):
            outputs[-1].finish = Finish.STOP
        elif outputs and reason["type"] == "length":
            outputs[-1].finish = Finish.LENGTH
        else:
            # As for a token outside the vocabulary, which SGLang replaces with a stop token.
            return [failure(request, native, {"message": reason.get("matched")})]
    return outputs


def failure(request: Request, native: Any, reason: dict[str, Any] | None) -> Output:
    if native.grammar and native.grammar.failure:
        return Output(request.id, None, Finish.INVALID, error=native.grammar.failure)
    reason = reason or {}
    finish = Finish.INVALID if reason.get("status_code") == HTTPStatus.BAD_REQUEST else Finish.ERROR
    return Output(request.id, None, finish, error=f"SGLang ended the request: {reason.get('message')}")
