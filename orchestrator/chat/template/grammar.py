"""The grammar of an answer that is JSON from its first token, and calls no tools."""

import json
from dataclasses import dataclass

from llguidance import LLMatcher

from orchestrator.chat.conversation import ResponseFormat
from orchestrator.config.errors import InvalidRequest

# Given free whitespace, a weak model pads its answer without end.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class JsonAnswerSpec:
    """See `GrammarSpec`."""

    schema: str

    def build(self) -> str:
        try:
            grammar = LLMatcher.grammar_from_json_schema(self.schema, overrides=_OPTIONS)  # type: ignore[arg-type]
            problem = LLMatcher.validate_grammar(grammar)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InvalidRequest(
                f"The response schema cannot be enforced: {problem.splitlines()[0]}", param="response_format"
            )
        return grammar


def json_answer_spec(response: ResponseFormat) -> JsonAnswerSpec:
    return JsonAnswerSpec(json.dumps({"type": "object"} if response.schema is None else response.schema))
