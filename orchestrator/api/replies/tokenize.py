"""The replies that need only the tokenizer, and no worker."""

from typing import Any

from orchestrator.api.requests.base import ConversationBody
from orchestrator.api.requests.tokenize import RawText, TokenizeBody
from orchestrator.chat.model import ServedModel


def count_tokens(body: ConversationBody, model: ServedModel, tenant: str) -> dict[str, Any]:
    return {"input_tokens": len(model.chat_format().prompt(body.to_conversation(), tenant).tokens)}


def tokenize(body: TokenizeBody, model: ServedModel, tenant: str) -> dict[str, Any]:
    if isinstance(body, RawText):
        text, tokens = (
            body.prompt,
            model.encode_raw(body.prompt, tenant, add_special_tokens=body.add_special_tokens),
        )
    else:
        prompt = model.chat_format().prompt(body.to_conversation(), tenant)
        text, tokens = prompt.text, prompt.tokens
    return {"count": len(tokens), "tokens": list(tokens), "prompt": text}
