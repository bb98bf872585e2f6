"""The grammar of an answer that is JSON from its first token, and calls no tools."""

import json
from dataclasses import dataclass

from llguidance import LLMatcher

from orchestrator.chat.conversation import ResponseFormat
from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.lark import Unenforceable, check
from orchestrator.chat.grammar.spec import Announce, Subject, working_on


@dataclass(frozen=True)
class JsonAnswerSpec:
    """See `GrammarSpec`."""

    schemas: str
    subject = Subject("the schema of response_format", "response_format")

    def build(self, announce: Announce) -> str:
        schema = json.loads(self.schemas)
        with working_on(self.subject._replace(blame=cost.blame(cost.weights(schema))), announce):
            if cause := cost.excess(schema):
                raise Unenforceable(cause)
            try:
                grammar = LLMatcher.grammar_from_json_schema(
                    self.schemas,
                    # Given free whitespace, a weak model pads its answer without end.
                    overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                )
            except ValueError as error:
                raise Unenforceable(str(error).splitlines()[0]) from None
            check(grammar, schema)
        return grammar


def json_answer_spec(response: ResponseFormat) -> JsonAnswerSpec:
    return JsonAnswerSpec(json.dumps({"type": "object"} if response.schema is None else response.schema))
