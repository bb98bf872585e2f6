"""The rule for an answer in a `ResponseFormat`, and the grammar of an answer that is nothing else."""

import json
from dataclasses import dataclass

from llguidance.gbnf_to_lark import gbnf_to_lark

from orchestrator.chat.conversation import Conversation, ResponseFormat
from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.json_rules import JsonRules
from orchestrator.chat.grammar.lark import Banned, LarkWriter, Unenforceable, check
from orchestrator.chat.grammar.spec import Announce, Subject, working_on
from orchestrator.chat.grammar.string_rules import whole_match
from orchestrator.config.errors import InvalidRequest

_BASE_BUDGET, _BUDGET_PER_CHARACTER = 1 << 20, 100
_NO_MARKUP = Banned("\x01", "\x01")
"""No JSON text holds a control character."""


def enforced_format(conversation: Conversation) -> ResponseFormat | None:
    """Raises `InvalidRequest`."""
    response = conversation.response_format
    if response and conversation.continue_last and conversation.messages[-1].content:
        raise InvalidRequest(
            f"{response.param} cannot be enforced on an answer that has already begun; leave one out",
            param=response.param,
        )
    return response


def writer_for(schemas: str) -> LarkWriter:
    return LarkWriter(_BASE_BUDGET + _BUDGET_PER_CHARACTER * len(schemas))


def subject_of(response: ResponseFormat) -> Subject:
    kind = "schema" if response.is_json else "pattern" if response.ebnf is None else "grammar"
    return Subject(f"the {kind} of {response.param}", response.param)


def response_rule(
    lark: LarkWriter, response: ResponseFormat, banned: Banned, think: str | None = None
) -> str:
    """`think` is as for `JsonRules`. Raises `Unenforceable`."""
    if response.regex is not None:
        return lark.terminal(whole_match(response.regex))
    if response.ebnf is not None:
        try:
            rules = gbnf_to_lark(response.ebnf)
        except Exception as error:  # The library raises nothing narrower.
            raise Unenforceable(f"it is not valid GBNF ({' '.join(str(error).split())[:200]})") from None
        return lark.rule(f"%lark {{\n{rules}}}")
    schema = {"type": "object"} if response.schema is None else response.schema
    return JsonRules(lark, schema, strict=response.strict, banned=banned, think=think).value(schema)


@dataclass(frozen=True)
class ResponseSpec:
    """See `GrammarSpec`. It binds the answer from its first token."""

    schemas: str
    subject: Subject

    def build(self, announce: Announce) -> str:
        response, lark = ResponseFormat(**json.loads(self.schemas)), writer_for(self.schemas)
        with working_on(self.subject._replace(blame=cost.blame(cost.weights(response.schema))), announce):
            grammar = lark.text(response_rule(lark, response, _NO_MARKUP))
            check(grammar, response.schema)
        return grammar


def response_spec(response: ResponseFormat) -> ResponseSpec:
    return ResponseSpec(json.dumps(vars(response)), subject_of(response))
