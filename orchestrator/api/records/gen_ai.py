"""A request's span in the terms of OpenTelemetry's conventions for generative AI, but for those with text."""

from orchestrator.api.completion.choice import FinishReason
from orchestrator.api.completion.completion import Completion, Usage
from orchestrator.chat.conversation import Conversation
from transfer.rpc.tracing import Attribute

_FINISH_REASONS = {
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CALLS: "tool_calls",
    FinishReason.MALFORMED: "error",
}
_INT64 = range(-(2**63), 2**63)


def attributes(completion: Completion, usage: Usage, first_token: float | None) -> dict[str, Attribute]:
    params, sampling = completion.params, completion.params.sampling
    reasons = [_FINISH_REASONS[each.finish_reason] for each in completion.choices if each.finish_reason]
    values: dict[str, Attribute | None] = {
        "operation.name": "chat" if isinstance(params.source, Conversation) else "text_completion",
        "provider.name": "baton",
        "request.model": completion.model.name,
        "request.max_tokens": params.max_tokens,
        "request.choice.count": params.n,
        "request.temperature": float(sampling.temperature),
        "request.top_p": float(sampling.top_p),
        "request.top_k": float(sampling.top_k) or None,
        "request.presence_penalty": float(sampling.presence_penalty),
        "request.frequency_penalty": float(sampling.frequency_penalty),
        "request.seed": params.seed if params.seed is not None and params.seed in _INT64 else None,
        "response.id": completion.id,
        "response.model": completion.model.name,
        "response.finish_reasons": reasons or None,
        "response.time_to_first_chunk": first_token,
        "usage.input_tokens": usage.prompt,
        "usage.cache_read.input_tokens": usage.cached,
        "usage.output_tokens": usage.output,
        "usage.reasoning.output_tokens": usage.reasoning,
    }
    return {f"gen_ai.{name}": value for name, value in values.items() if value is not None}
