"""The body of `/tokenize`: a raw prompt, or else a conversation as Chat Completions takes it."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from orchestrator.api.requests.base import Body
from orchestrator.api.requests.chat import ChatConversation
from orchestrator.api.requests.validation import variant_tag

_RAW, _CHAT = variant_tag("raw"), variant_tag("chat")


class RawText(Body):
    prompt: str
    add_special_tokens: bool = True


def _variant(sent: dict[str, Any]) -> str:
    return _CHAT if sent.get("prompt") is None else _RAW


TokenizeBody = Annotated[
    Annotated[RawText, Tag(_RAW)] | Annotated[ChatConversation, Tag(_CHAT)], Discriminator(_variant)
]
