"""The replies that need only the tokenizer, and no worker."""

from typing import Any

from orchestrator.api.requests.base import ConversationBody, check_token_ids
from orchestrator.api.requests.tokenize import DetokenizeBody, RawText, TokenizeBody
from orchestrator.api.requests.validation import invalid
from orchestrator.chat.model import ServedModel

MAX_DETOKENIZED = 1 << 20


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


def detokenize(body: DetokenizeBody, model: ServedModel, tenant: str) -> dict[str, Any]:
    if len(body.tokens) > MAX_DETOKENIZED:
        raise invalid("tokens", f"may hold at most {MAX_DETOKENIZED} token ids")
    check_token_ids("tokens", body.tokens, model.vocab_size)
    return {"prompt": model.vocabulary.text_of(body.tokens, special=not body.skip_special_tokens)}
