"""Counts how turns end, and logs the signs of a broken session: stripped reasoning and malformed turns."""

import json
import logging
from typing import Any

from orchestrator.api import metrics
from orchestrator.api.choice import Choice
from orchestrator.api.plan import Plan
from orchestrator.chat.conversation import Conversation

logger = logging.getLogger(__name__)

_OUTCOMES = {"stop": "text", "calls": "tool_calls", "length": "truncated", "malformed": "malformed"}


class Diagnosis:
    def __init__(self, *, log_raw_output: bool) -> None:
        self._log_raw_output = log_raw_output
        self._warned = False
        for outcome in _OUTCOMES.values():
            metrics.PARSED_TURNS.labels(outcome)

    def check_history(self, plan: Plan) -> None:
        source = plan.job.source
        if not (isinstance(source, Conversation) and source.thinking):
            return
        stripped = sum(1 for message in source.messages if message.calls and message.reasoning is None)
        metrics.STRIPPED_REASONING.inc(stripped)
        if stripped and not self._warned:
            self._warned = True
            logger.warning(
                "%s has tool turns without their reasoning, so the model cannot see why it made those calls. "
                "Have the client, and any gateway before this server, send the reasoning back. "
                "From here on, only baton_stripped_reasoning_turns_total counts such turns.",
                plan.id,
            )

    def check_answer(self, plan: Plan, choice: Choice) -> None:
        if choice.ending is None or not isinstance(plan.job.source, Conversation):
            return
        metrics.PARSED_TURNS.labels(_OUTCOMES[choice.ending]).inc()
        if choice.fault is None:
            return
        metrics.MALFORMED_TURNS.labels(choice.fault.kind).inc()
        logger.warning("%s is a malformed turn: %s", choice.request.id, choice.fault.kind)
        if self._log_raw_output:
            logger.warning("raw output: %s", json.dumps(_replay(plan, plan.job.source, choice)))


def _replay(plan: Plan, conversation: Conversation, choice: Choice) -> dict[str, Any]:
    """A line for `baton parse`."""
    named = conversation.tool_choice.name
    tokens = [token for token in choice.tokens if token not in choice.request.stop_tokens]
    return {
        "id": choice.request.id,
        "dialect": plan.model.chat_format().name,
        "thinking": plan.in_reasoning,
        "tools": [{"type": "function", "function": tool.function} for tool in conversation.tools],
        "tool_choice": {"type": "function", "function": {"name": named}}
        if named
        else conversation.tool_choice.mode,
        "parallel_tool_calls": conversation.tool_choice.parallel,
        "output": plan.model.vocabulary.decode(tokens),
        "engine_finish": "length" if choice.ending == "length" else "stop",
    }
