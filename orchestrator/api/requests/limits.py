"""The fields that say how an answer and its reasoning end, as vLLM, SGLang and others spell them."""

from typing import Annotated

from orchestrator.api.requests.validation import Object, integer, invalid

NO_BUDGET = -1
Budget = Annotated[int, integer(NO_BUDGET)]


class LimitFields(Object):
    min_tokens: Annotated[int, integer(0)] = 0
    min_new_tokens: Annotated[int, integer(0)] = 0
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    thinking_token_budget: Budget = NO_BUDGET
    thinking_budget: Budget = NO_BUDGET
    thinking_budget_tokens: Budget = NO_BUDGET
    reasoning_budget_tokens: Budget = NO_BUDGET

    def least_tokens(self, max_tokens: int | None) -> int:
        """Raises `InvalidRequest`."""
        least = max(self.min_tokens, self.min_new_tokens)
        if max_tokens is not None and least > max_tokens:
            param = "min_tokens" if least == self.min_tokens else "min_new_tokens"
            raise invalid(param, f"is above the token limit, which is {max_tokens}. Raise the limit")
        return least

    def smallest_budget(self, *nested: int) -> int | None:
        """`nested` are the spellings inside one API's own objects."""
        budgets = (
            self.thinking_token_budget,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget_tokens,
            *nested,
        )
        return min((budget for budget in budgets if budget != NO_BUDGET), default=None)
