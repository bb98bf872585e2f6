"""A thinking budget in a worker's terms."""

from collections.abc import Sequence

from orchestrator.chat.model import ServedModel
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from workers.api.request import ThinkingBudget


def thinking_budget(tokens: int, model: ServedModel, tenant: str, *, in_reasoning: bool) -> ThinkingBudget:
    """Where the prompt has not opened a think block, the answer may still begin with one."""
    closing = tuple(model.encode_raw(THINK_CLOSE, tenant, add_special_tokens=False))
    return ThinkingBudget(tokens, "" if in_reasoning else THINK_OPEN, THINK_CLOSE, closing)


def ends_in_reasoning(raw_prompt: Sequence[int], model: ServedModel) -> bool:
    text = model.vocabulary.decode(list(raw_prompt))
    return text.rfind(THINK_OPEN) > text.rfind(THINK_CLOSE)
