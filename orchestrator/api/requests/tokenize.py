"""The bodies of `/detokenize` and `/tokenize`, which takes a raw prompt or Chat Completions' messages."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from orchestrator.api.requests.base import Body
from orchestrator.api.requests.chat import ChatConversation
from orchestrator.api.requests.validation import Array, variant_tag

_RAW, _CHAT = variant_tag("raw"), variant_tag("chat")


class RawText(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Array[int]
    skip_special_tokens: bool = False


def _variant(sent: dict[str, Any]) -> str:
    return _CHAT if sent.get("prompt") is None else _RAW


TokenizeBody = Annotated[
    Annotated[RawText, Tag(_RAW)] | Annotated[ChatConversation, Tag(_CHAT)], Discriminator(_variant)
]
