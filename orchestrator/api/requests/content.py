"""What the chat APIs spell alike in a conversation: text, reasoning effort and the answer's format."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field
from typing_extensions import TypedDict

from orchestrator.api.requests.validation import Array, Needed, Object, OneOf, Verbatim
from orchestrator.chat.conversation import Effort, EffortName, ResponseFormat

T = TypeVar("T")

PART_SEPARATOR = "\n\n"

EFFORTS: dict[EffortName, Effort | None] = {
    "": None,
    "none": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
    "ultra": "max",
}


class TextPart(TypedDict):
    type: Annotated[Literal["text", "input_text", "output_text", "", None], Field(default="text")]
    text: str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]


class RedactedThinking(TypedDict):
    """Another provider's reasoning. Only that provider can read it, so it is left out."""

    type: Literal["redacted_thinking"]


AnyText = str | TextPart | RefusalPart
Text = Annotated[str | Array[Annotated[AnyText, OneOf("type", "Send text only")]], OneOf()]
"""A string, or an array of parts. Any part but text, such as an image, is refused."""


def parts_of(content: str | Sequence[T] | None) -> Sequence[str | T]:
    return [content or ""] if content is None or isinstance(content, str) else content


def text_of(content: str | Iterable[AnyText] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return PART_SEPARATOR.join([part if isinstance(part, str) else part["text"] for part in content])


class TemplateArguments(Verbatim):
    """vLLM's and SGLang's `chat_template_kwargs`."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: EffortName = ""
    drop_thinking: bool = True

    def thinks(self) -> bool | None:
        return self.enable_thinking if self.thinking is None else self.thinking


NO_TEMPLATE_ARGUMENTS = TemplateArguments.model_validate({})


class PlainFormat(Object):
    type: Literal["text", "json_object", ""] = "text"

    def to_format(self) -> ResponseFormat | None:
        return ResponseFormat() if self.type == "json_object" else None


class JsonSchema(Object):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False

    def to_format(self) -> ResponseFormat:
        return ResponseFormat(self.schema_, self.strict)


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class ChatSchemaFormat(Object):
    type: Literal["json_schema"]
    json_schema: Needed[JsonSchema]

    def to_format(self) -> ResponseFormat:
        return self.json_schema.to_format()


OutputFormat = Annotated[PlainFormat | SchemaFormat, OneOf("type")]
ChatOutputFormat = Annotated[PlainFormat | ChatSchemaFormat, OneOf("type")]
