"""What the replies of Completions and Chat Completions share."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice, starmap
from typing import Any, ClassVar

import orjson

from orchestrator.api.completion.choice import (
    CompletionChoice,
    FinishReason,
)
from orchestrator.api.completion.completion import Completion
from orchestrator.api.completion.echo import Echo
from orchestrator.api.errors import ApiError, openai_error
from orchestrator.api.replies.base import Reply, data_line
from orchestrator.api.requests.base import ChoicesBody
from orchestrator.config.errors import InvalidRequest
from workers.api.request import Output
from workers.api.scores import Score

# A malformed answer gets this far only with a broken call, which the agent hands back to the model.
FINISH_REASONS: dict[FinishReason | None, str | None] = {
    None: None,
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.CALLS: "tool_calls",
    FinishReason.MALFORMED: "tool_calls",
}
MAX_ECHOED_IDS = 1 << 21
"""Of the prompts, over the choices of a whole reply that has several."""
_BYTES_PER_ECHOED_VALUE = 400
_ITEMS_AT_ONCE = 1024
_DONE = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class ChoicesReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, completion: Completion, body: ChoicesBody) -> None:
        super().__init__(completion, body)
        self._final_usage = body.stream_options.include_usage
        self._running_usage = self._final_usage and body.stream_options.continuous_usage_stats
        self._token_ids = body.return_token_ids
        if self._token_ids and not self.streams:
            _check_echoed_ids(completion)
        texts = sum(len(choice.echo.text) for choice in completion.choices if choice.echo)
        self.echo_bytes = _BYTES_PER_ECHOED_VALUE * completion.echoed_values + 4 * texts
        self._scores = completion.params.sampling.logprobs is not None
        self.detailed = self._running_usage or self._token_ids or self._scores
        """Whether each token needs a chunk with more than its text."""
        head = orjson.dumps(self._envelope(self.chunk_object))[:-1]
        self.heads = [
            b'data: %b,"choices":[{"index":%d,' % (head, choice.index) for choice in completion.choices
        ]
        """Each choice's chunks begin with the same bytes."""

    @abstractmethod
    def answer(self, choice: CompletionChoice) -> dict[str, Any]:
        """The fields that hold a finished choice's text."""

    @abstractmethod
    def logprobs(self, scored: Sequence[tuple[Output, int]]) -> dict[str, Any]: ...

    def chunk(
        self, choice: CompletionChoice, fields: dict[str, Any], *, token: bool, last: bool = False
    ) -> bytes:
        """With `token`, the chunk carries the details of the latest token."""
        entry = {
            "index": choice.index,
            **fields,
            "logprobs": self.logprobs(choice.scored[-1:]) if token and self._scores else None,
            "finish_reason": FINISH_REASONS[choice.finish_reason] if last else None,
        }
        if self._token_ids:
            entry["token_ids"] = choice.tokens[-1:] if token else []
        usage = {"usage": self._usage()} if self._running_usage else {}
        return data_line({**self._envelope(self.chunk_object), "choices": [entry], **usage})

    def end(self) -> bytes:
        if not self._final_usage:
            return _DONE
        return data_line({**self._envelope(self.chunk_object), "choices": [], "usage": self._usage()}) + _DONE

    def error(self, error: ApiError) -> bytes:
        return data_line(openai_error(error)) + _DONE

    def whole(self) -> dict[str, Any]:
        # One by one, since orjson keeps the GIL from the event loop for the length of a call.
        choices = [orjson.Fragment(orjson.dumps(self._entry(choice))) for choice in self.completion.choices]
        return {**self._envelope(self.whole_object), "choices": choices, "usage": self._usage()}

    def _entry(self, choice: CompletionChoice) -> dict[str, Any]:
        entry = {
            "index": choice.index,
            **self.answer(choice),
            "logprobs": self.logprobs(choice.scored) if self._scores else None,
            "finish_reason": FINISH_REASONS[choice.finish_reason],
        }
        if self._token_ids:
            entry |= {"token_ids": choice.tokens, "prompt_token_ids": list(choice.request.prompt)}
        return entry

    def prompt_logprobs(self, echo: Echo | None) -> dict[str, Any]:
        """vLLM's field, if it was asked for: at each position, the prompt's token and then the best."""
        if not echo or (alternatives := self.completion.params.prompt_logprobs) is None:
            return {}

        def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": finite(logprob), "rank": rank, "decoded_token": self.spell(token)}

        def row(token: int, score: Score) -> dict[str, Any]:
            best = enumerate(score.top_logprobs, 1)
            own = {str(token): entry(token, score.logprob, score.rank)}
            return own | {str(other): entry(other, logprob, rank) for rank, (other, logprob) in best}

        return {"prompt_logprobs": [None, *serialized(starmap(row, echo.rows(alternatives)))]}

    def spell(self, token: int) -> str:
        """A token that is only part of a character is spelled as its bytes, so that no two look alike."""
        data = self.completion.model.vocabulary.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _envelope(self, kind: str) -> dict[str, Any]:
        return {
            "id": self.completion.id,
            "object": kind,
            "created": self.created,
            "model": self.completion.model.name,
        }

    def _usage(self) -> dict[str, Any]:
        usage = self.completion.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            "prompt_cache_hit_tokens": usage.cached,
            "prompt_cache_miss_tokens": usage.prompt - usage.cached,
        }


def _check_echoed_ids(completion: Completion) -> None:
    count = sum(len(choice.request.prompt) for choice in completion.choices)
    if count > MAX_ECHOED_IDS and len(completion.choices) > 1:
        raise InvalidRequest(
            f"`return_token_ids` repeats the prompt in each choice: {count} ids, over the limit of "
            f"{MAX_ECHOED_IDS}. Ask for fewer choices, or stream the reply.",
            param="return_token_ids",
        )


def serialized(items: Iterable[Any]) -> list[orjson.Fragment]:
    """A long array's items as runs of JSON, so that few of them exist as objects at a time."""
    rest, runs = iter(items), []
    while run := list(islice(rest, _ITEMS_AT_ONCE)):
        runs.append(orjson.Fragment(orjson.dumps(run)[1:-1]))
    return runs


def finite(logprob: float | None) -> float:
    return _LOWEST_LOGPROB if logprob is None else max(logprob, _LOWEST_LOGPROB)
