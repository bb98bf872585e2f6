"""A grammar that is yet to be built, and the refusal of one that cannot be."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from orchestrator.chat.grammar.lark import OverBudget, Unenforceable
from orchestrator.config.errors import InvalidRequest


class Subject(NamedTuple):
    """The part of a request that a build is working on, as a refusal names it."""

    name: str
    param: str
    blame: str = ""
    """From `cost.blame`."""

    def refusal(self, cause: str) -> InvalidRequest:
        advice = "Simplify it, or turn off strict" if self.param == "tools" else "Simplify it"
        return InvalidRequest(f"Cannot enforce {self.name}: {cause}. {advice}.", param=self.param)


Announce = Callable[[Subject], object]


class GrammarSpec(Hashable, Protocol):
    """All that one grammar depends on: equal specs give equal grammars. It must pickle."""

    @property
    def schemas(self) -> str:
        """The caller's part, as JSON."""

    @property
    def subject(self) -> Subject:
        """The whole."""

    def build(self, announce: Announce) -> str:
        """The grammar, in llguidance's syntax. Raises `InvalidRequest`.

        Nothing here bounds its time or memory, so a router leaves it to the `GrammarCompiler`.
        """


@contextmanager
def working_on(subject: Subject, announce: Announce) -> Iterator[None]:
    """Announces the subject first, since a build that is killed at a limit can say no more."""
    announce(subject)
    try:
        yield
    except (Unenforceable, OverBudget) as error:
        raise subject.refusal(str(error)) from None
    except RecursionError:
        raise subject.refusal("it is nested too deeply") from None
