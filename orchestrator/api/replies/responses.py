"""OpenAI's Responses."""

import json
from itertools import count, cycle
from typing import Any

import orjson

from orchestrator.api.completion.choice import CALL, CONTENT, REASONING, FinishReason, Part
from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ApiError
from orchestrator.api.replies.base import named_event
from orchestrator.api.replies.blocks import BlocksReply
from orchestrator.api.requests.responses import ResponsesBody

_ID_PREFIXES = {REASONING: "rs", CONTENT: "msg", CALL: "fc"}
_EVENTS = {
    REASONING: "response.reasoning_text",
    CONTENT: "response.output_text",
    CALL: "response.function_call_arguments",
}
# The request's fields that a response repeats, with their defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
_LARGE_BYTES = 64 * 1024
_GAP = b"\0"
"""Stands for a large echoed field, so that a stream's events share one copy. JSON has no such byte."""


class ResponsesReply(BlocksReply):
    def __init__(self, completion: Completion, body: ResponsesBody) -> None:
        super().__init__(completion, body)
        self._names = body.namespaced_names()
        # Written by json, which unlike orjson takes integers of any size.
        echo = {
            key: json.dumps(body.sent.get(key, default), ensure_ascii=False).encode()
            for key, default in _ECHOED.items()
        }
        self.echo_bytes = sum(map(len, echo.values()))
        self._large = {
            key: value for key, value in echo.items() if self.streams and len(value) > _LARGE_BYTES
        }
        self._echo = {key: orjson.Fragment(_GAP if key in self._large else echo[key]) for key in echo}
        self._sequence = count()
        self._delta_head = b""

    def start(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(
            self._event(f"response.{name}", response=response) for name in ("created", "in_progress")
        )

    def open_part(self, part: Part) -> bytes:
        name = f"{_EVENTS[part.kind]}.delta"
        self._delta_head = named_event({"type": name, **self._place(part), **_no_logprobs(part)})[:-3]
        added = self._event(
            "response.output_item.added", output_index=part.index, item=self._item(part, False)
        )
        if part.kind is CALL:
            return added
        return added + self._event(
            "response.content_part.added", **self._place(part), part=_content(part, "")
        )

    def extend_part(self, part: Part, text: str) -> bytes:
        values = (self._delta_head, orjson.dumps(text), next(self._sequence))
        return b'%b,"delta":%b,"sequence_number":%d}\n\n' % values

    def close_part(self, part: Part) -> bytes:
        name, place, item = f"{_EVENTS[part.kind]}.done", self._place(part), self._item(part, True)
        if part.kind is CALL:
            events = self._event(name, **place, name=item["name"], arguments=item["arguments"])
        else:
            events = self._event(name, **place, text=part.text, **_no_logprobs(part))
            events += self._event("response.content_part.done", **place, part=item["content"][0])
        return events + self._event("response.output_item.done", output_index=part.index, item=item)

    def end(self) -> bytes:
        response = self.whole()
        return self.close_last() + self._event(f"response.{response['status']}", response=response)

    def error(self, error: ApiError) -> bytes:
        failure = {"code": "server_error" if error.retryable else "invalid_prompt", "message": error.message}
        return self._event("response.failed", response=self._response("failed", error=failure))

    def pieces(self, events: bytes) -> list[bytes]:
        first, *rest = events.split(_GAP)
        return [first, *(piece for pair in zip(cycle(self._large.values()), rest) for piece in pair)]

    def whole(self) -> dict[str, Any]:
        usage, cut = self.completion.usage(), self.choice.finish_reason is FinishReason.LENGTH
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(part, True) for part in self.choice.parts],
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        )

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event({"type": kind, **fields, "sequence_number": next(self._sequence)})

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        return {
            "id": self.completion.id,
            "object": "response",
            "created_at": self.created,
            "model": self.completion.model.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._echo,
            **fields,
        }

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self.completion.id.partition('_')[2]}_{part.index}"

    def _place(self, part: Part) -> dict[str, Any]:
        place = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.kind is CALL else {**place, "content_index": 0}

    def _item(self, part: Part, done: bool) -> dict[str, Any]:
        last = part is self.choice.parts[-1]
        cut = part.open_call or (
            part.kind is not CALL and last and self.choice.finish_reason is FinishReason.LENGTH
        )
        item = {
            "id": self._item_id(part),
            "status": ("incomplete" if cut else "completed") if done else "in_progress",
        }
        if part.kind is CALL:
            names = self._names.get(part.name) or {"name": part.name}
            arguments = part.text if done else ""
            return {"type": "function_call", **item, "call_id": part.call_id, **names, "arguments": arguments}
        content = [_content(part, part.text)] if done else []
        if part.kind is REASONING:
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}


def _content(part: Part, text: str) -> dict[str, Any]:
    if part.kind is REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}


def _no_logprobs(part: Part) -> dict[str, Any]:
    return {"logprobs": []} if part.kind is CONTENT else {}
