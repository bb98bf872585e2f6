"""Counts how chat answers end, and logs signs of a broken session: stripped reasoning, malformed answers."""

import json
import logging
from typing import Any

from orchestrator.api import metrics
from orchestrator.api.completion.choice import CompletionChoice, FinishReason
from orchestrator.api.completion.completion import Completion
from orchestrator.chat.conversation import Conversation

logger = logging.getLogger(__name__)

_OUTCOMES = {
    FinishReason.STOP: "text",
    FinishReason.CALLS: "tool_calls",
    FinishReason.LENGTH: "truncated",
    FinishReason.MALFORMED: "malformed",
}


class ChatMonitor:
    def __init__(self, *, log_raw_output: bool) -> None:
        self._log_raw_output = log_raw_output
        self._warned = False
        for outcome in _OUTCOMES.values():
            metrics.PARSED_TURNS.labels(outcome)

    def check_history(self, completion: Completion) -> None:
        source = completion.params.source
        if not (
            isinstance(source, Conversation) and source.thinking and completion.model.chat_format().reasons
        ):
            return
        stripped = sum(1 for message in source.messages if message.calls and message.reasoning is None)
        metrics.STRIPPED_REASONING.inc(stripped)
        if stripped and not self._warned:
            self._warned = True
            logger.warning(
                "%s has tool turns without their reasoning, so the model cannot see why it made those calls. "
                "Have the client, and any gateway before this server, send the reasoning back. "
                "From here on, only baton_stripped_reasoning_turns_total counts such turns.",
                completion.id,
            )

    def check_answer(self, completion: Completion, choice: CompletionChoice) -> None:
        if choice.finish_reason is None or not isinstance(completion.params.source, Conversation):
            return
        metrics.PARSED_TURNS.labels(_OUTCOMES[choice.finish_reason]).inc()
        if choice.fault is None:
            return
        metrics.MALFORMED_TURNS.labels(choice.fault.kind).inc()
        logger.warning("%s is a malformed answer: %s", choice.request.id, choice.fault.kind)
        if self._log_raw_output:
            logger.warning(
                "raw output: %s", json.dumps(_replay(completion, completion.params.source, choice))
            )


def _replay(completion: Completion, conversation: Conversation, choice: CompletionChoice) -> dict[str, Any]:
    """A line for `baton parse`."""
    named = conversation.tool_choice.name
    tokens = [token for token in choice.tokens if token not in choice.request.stop_tokens]
    return {
        "id": choice.request.id,
        "dialect": completion.model.chat_format().name,
        "thinking": completion.in_reasoning,
        "tools": [{"type": "function", "function": tool.function} for tool in conversation.tools],
        "tool_choice": {"type": "function", "function": {"name": named}}
        if named
        else conversation.tool_choice.mode,
        "parallel_tool_calls": conversation.tool_choice.parallel,
        "output": completion.model.vocabulary.decode(tokens),
        "engine_finish": "length" if choice.finish_reason is FinishReason.LENGTH else "stop",
    }
