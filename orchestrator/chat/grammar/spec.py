"""A grammar that is yet to be built, and the refusal of one that cannot be."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

from orchestrator.chat.grammar.lark import OverBudget, Unenforceable
from orchestrator.config.errors import InvalidRequest


class GrammarSpec(Hashable, Protocol):
    """All that one grammar depends on: equal specs give equal grammars."""

    def build(self) -> str:
        """In llguidance's syntax. Raises `InvalidRequest`."""


@contextmanager
def refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (Unenforceable, OverBudget, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        advice = "Simplify it, or turn off strict" if param == "tools" else "Simplify it"
        raise InvalidRequest(f"Cannot enforce {subject}: {cause}. {advice}.", param=param) from None
