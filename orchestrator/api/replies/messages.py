"""Anthropic's Messages."""

from typing import Any

import orjson

from orchestrator.api.completion.choice import CALL, CONTENT, REASONING, FinishReason, Part
from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ApiError, anthropic_error
from orchestrator.api.replies.base import named_event
from orchestrator.api.replies.blocks import BlocksReply
from orchestrator.api.requests.base import SamplingBody

_STOP_REASONS: dict[FinishReason | None, str] = {
    FinishReason.STOP: "end_turn",
    FinishReason.LENGTH: "max_tokens",
    FinishReason.CALLS: "tool_use",
}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{%b:%b}}\n\n'
_DELTA_KEYS = {
    REASONING: b'"type":"thinking_delta","thinking"',
    CONTENT: b'"type":"text_delta","text"',
    CALL: b'"type":"input_json_delta","partial_json"',
}
_SIGNATURE_KEYS = b'"type":"signature_delta","signature"'
# Nothing is signed or checked, but clients drop a thinking block that has no signature.
_SIGNATURE = "unsigned"


class MessagesReply(BlocksReply):
    def __init__(self, completion: Completion, body: SamplingBody) -> None:
        super().__init__(completion, body)
        # Claude Code, resuming a session, drops the reasoning of any model but the one it asks for.
        self._model = body.model or completion.model.name

    def shows_broken(self, call: Part) -> bool:
        """The anthropic SDK completes arguments that are cut short, and would have the call run."""
        return False

    def start(self) -> bytes:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        return named_event({"type": "message_start", "message": message})

    def open_part(self, part: Part) -> bytes:
        return named_event(
            {"type": "content_block_start", "index": part.index, "content_block": _block(part, "")}
        )

    def extend_part(self, part: Part, text: str) -> bytes:
        return _DELTA % (part.index, _DELTA_KEYS[part.kind], orjson.dumps(text))

    def close_part(self, part: Part) -> bytes:
        if part.open_call:  # Cut off by `max_tokens`. Clients run a call when its block stops.
            return b""
        signature = _DELTA % (part.index, _SIGNATURE_KEYS, orjson.dumps(_SIGNATURE))
        stop = named_event({"type": "content_block_stop", "index": part.index})
        return signature + stop if part.kind is REASONING else stop

    def end(self) -> bytes:
        delta = named_event({"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()})
        return self.close_last() + delta + named_event({"type": "message_stop"})

    def error(self, error: ApiError) -> bytes:
        return named_event(anthropic_error(error))

    def whole(self) -> dict[str, Any]:
        blocks = [_block(part, part.text) for part in self.choice.parts if not part.open_call]
        return self._message(blocks, self._stop_fields())

    def _message(self, content: list[dict[str, Any]], stop_fields: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": self.completion.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **stop_fields,
            "usage": self._usage(),
        }

    def _stop_fields(self) -> dict[str, Any]:
        if self.choice.finish_reason is FinishReason.STOP and self.choice.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.choice.stop_string}
        return {"stop_reason": _STOP_REASONS[self.choice.finish_reason], "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        usage = self.completion.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
        }


def _block(part: Part, text: str) -> dict[str, Any]:
    if part.kind is CONTENT:
        return {"type": "text", "text": text}
    if part.kind is REASONING:
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": orjson.Fragment(text or "{}")}
