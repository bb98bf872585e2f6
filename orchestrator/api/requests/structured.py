"""vLLM's and SGLang's fields that hold an answer to a schema, a pattern or a grammar."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from orchestrator.api.requests.parsing import parse_json
from orchestrator.api.requests.validation import Array, Object, explained, invalid, unsupported
from orchestrator.chat.conversation import ResponseFormat
from orchestrator.config.errors import InvalidRequest

_Schema = Annotated[str | dict[str, Any], explained("must be a JSON Schema, as an object or as text")]


class StructuredOutputs(Object):
    json_: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Array[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: Annotated[None, unsupported("")] = None
    whitespace_pattern: Annotated[None, unsupported("")] = None
    disable_any_whitespace: Annotated[None, unsupported(False)] = None
    disable_additional_properties: Annotated[None, unsupported(False)] = None

    def formats(self) -> Iterator[ResponseFormat]:
        if self.json_ is not None:
            yield _schema_format(self.json_, "structured_outputs.json")
        if self.json_object:
            yield ResponseFormat(param="structured_outputs.json_object")
        if self.regex is not None:
            yield ResponseFormat(regex=self.regex, param="structured_outputs.regex")
        if self.choice is not None:
            yield ResponseFormat(
                regex="|".join(map(_literal, self.choice)), param="structured_outputs.choice"
            )
        if self.grammar is not None:
            yield ResponseFormat(ebnf=self.grammar, param="structured_outputs.grammar")


class StructuredFields(Object):
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: _Schema = ""
    regex: str = ""
    ebnf: str = ""

    def only_format(self, standard: ResponseFormat | None) -> ResponseFormat | None:
        """`standard` is the one in the API's own field. Raises `InvalidRequest`."""
        formats = [*([standard] if standard else []), *self.structured_outputs.formats()]
        if self.json_schema != "":
            formats.append(_schema_format(self.json_schema, "json_schema"))
        if self.regex:
            formats.append(ResponseFormat(regex=self.regex, param="regex"))
        if self.ebnf:
            formats.append(ResponseFormat(ebnf=self.ebnf, param="ebnf"))
        if len(formats) == 2 and standard == ResponseFormat() and formats[1].is_json:
            return formats[1]  # Scripts switch JSON on in one field, and give its schema in another.
        if len(formats) > 1:
            raise invalid(formats[1].param, f"and `{formats[0].param}` both give a format. Leave one out")
        return formats[0] if formats else None


def _literal(text: str) -> str:
    """`re.escape` also escapes whitespace, which llguidance does not allow everywhere."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _schema_format(schema: str | dict[str, Any], param: str) -> ResponseFormat:
    try:
        return ResponseFormat(parse_json(schema.encode()) if isinstance(schema, str) else schema, param=param)
    except InvalidRequest as error:  # A schema in a string has a body's limits.
        raise InvalidRequest(str(error).replace("The body", f"`{param}`"), param=param) from None
