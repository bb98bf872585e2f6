"""The parts of a message that are not plain text. Each becomes the text that it holds, or a placeholder."""

import base64
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator
from typing_extensions import TypedDict

from orchestrator.api.requests.content import AnyText, text_of
from orchestrator.api.requests.validation import UNSUPPORTED_VALUE, Array, Maybe, OneOf, invalid

# DeepSeek's API writes these two.
_IMAGE, _DOCUMENT = "[Unsupported Image]", "[Unsupported Document]"
_PLACEHOLDERS = {
    **dict.fromkeys(("image", "image_url", "input_image"), _IMAGE),
    **dict.fromkeys(("document", "file", "input_file"), _DOCUMENT),
}
# Claude Code knows these phrases, and drops the part. Otherwise it resends it with every later message.
_CAUSES = {
    "image": "Could not process image, since this model reads only text",
    "document": "Could not process PDF or other binary data, since this model reads only text",
}
_TEXT_MEDIA = ("text/", "application/json", "application/xml")
_SYSTEM_ROLES = ("system", "developer", "latest_reminder")


class LeftOut(str):
    """What the model reads in place of a part or an item that it cannot be given."""

    kind: str


def left_out(kind: str) -> LeftOut:
    placeholder = LeftOut(_PLACEHOLDERS.get(kind) or f"[Left out: {kind[:64]}]")
    placeholder.kind = kind[:64]
    return placeholder


class AnyObject(TypedDict):
    type: str


Unreadable = Annotated[AnyObject, AfterValidator(lambda sent: left_out(sent["type"]))]
_Passages = Annotated[str | Array[Annotated[AnyText, OneOf("type", other=Unreadable)]], OneOf()]


class DocumentSource(TypedDict):
    type: Maybe[str]
    media_type: Maybe[str]
    data: Maybe[str]
    content: Maybe[_Passages]


class DocumentPart(TypedDict):
    type: Literal["document"]
    source: Maybe[DocumentSource]
    title: Maybe[str]
    context: Maybe[str]


class SearchResultPart(TypedDict):
    type: Literal["search_result"]
    source: Maybe[str]
    title: Maybe[str]
    content: Maybe[_Passages]


class File(TypedDict):
    filename: Maybe[str]
    file_data: Maybe[str]


class FilePart(TypedDict):
    type: Literal["file"]
    file: Maybe[File]


class InputFilePart(File):
    type: Literal["input_file"]


class ToolReferencePart(TypedDict):
    """What a search for tools has found. The tool itself is in `tools`, which the model sees whole."""

    type: Literal["tool_reference"]
    tool_name: str


class SummaryPart(TypedDict):
    """Another provider's summary of the history before it."""

    type: Literal["compaction"]
    content: Maybe[str]


_Readable = DocumentPart | SearchResultPart | FilePart | InputFilePart | ToolReferencePart | SummaryPart


def _read(part: _Readable | LeftOut) -> str:
    if isinstance(part, LeftOut):
        return part
    headings: Sequence[str | None] = ()
    text: str | None
    if part["type"] == "document":
        headings, text = (part["title"], part["context"]), _document_text(part["source"])
    elif part["type"] == "search_result":
        headings, text = (part["title"], part["source"]), text_of(part["content"])
    elif part["type"] == "tool_reference":
        text = part["tool_name"]
    elif part["type"] == "compaction":
        text = part["content"]
    else:
        file = (part["file"] if part["type"] == "file" else part) or File(filename=None, file_data=None)
        headings, text = (file["filename"],), _data_url_text(file["file_data"] or "")
    return left_out(part["type"]) if text is None else "\n".join([*filter(None, headings), text])


PART = OneOf("type", other=Annotated[_Readable, OneOf("type", other=Unreadable), AfterValidator(_read)])
"""For a union of parts that has `str`, which a part of any other type becomes."""
Content = Annotated[str | Array[Annotated[AnyText, PART]], OneOf()]


def refuse_unreadable_question(field: str, entries: Sequence[Mapping[str, Any]]) -> None:
    """Refuses what is left out of the user's message that is to be answered: that user can still resend it.

    Anywhere else, a refusal would come again on each later turn. That includes a message beside tool results,
    where agents put the images that their tools return.
    """
    turns = [index for index, entry in enumerate(entries) if entry.get("role") not in _SYSTEM_ROLES]
    if turns and entries[turns[-1]].get("role") == "assistant":
        turns.pop()  # The start of the answer.
    if not turns or entries[turns[-1]].get("role") != "user":
        return
    for index in reversed(turns):
        if _has_result(entries[index]):
            return
        if entries[index].get("role") != "user":
            break
    for place, part in enumerate(_parts(entries[turns[-1]])):
        if isinstance(part, LeftOut):
            cause = _CAUSES.get(part.kind, "This model cannot read that")
            problem = f"is {part.kind!r}. {cause}. Send text only: remove it, or describe it"
            raise invalid(f"{field}[{turns[-1]}].content[{place}].type", problem, UNSUPPORTED_VALUE)


def _parts(entry: Mapping[str, Any]) -> Sequence[Any]:
    return content if isinstance(content := entry.get("content"), list) else ()


def _has_result(entry: Mapping[str, Any]) -> bool:
    return (
        entry.get("role") == "tool"
        or (entry.get("type") or "").endswith("_output")
        or any(type(part) is dict and part["type"] == "tool_result" for part in _parts(entry))
    )


def _document_text(source: DocumentSource | None) -> str | None:
    if source is None:
        return None
    if source["type"] == "content":
        return text_of(source["content"])
    if source["type"] == "base64":
        return _data_url_text(f"data:{source['media_type']};base64,{source['data'] or ''}")
    return source["data"] if source["type"] == "text" else None


def _data_url_text(url: str) -> str | None:
    """None unless it holds UTF-8 text in base64."""
    head, _, data = url.partition(",")
    if not (head.lower().removeprefix("data:").startswith(_TEXT_MEDIA) and head.endswith(";base64")):
        return None
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        return None
