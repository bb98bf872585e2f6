"""OpenAI's Completions."""

from collections.abc import Sequence
from typing import Any

import orjson

from orchestrator.api.completion.choice import CONTENT, CompletionChoice, Delta
from orchestrator.api.completion.echo import Echo
from orchestrator.api.replies.base import data_line
from orchestrator.api.replies.openai import ChoicesReply, finite, serialized
from workers.api.request import Output

_CHUNK = b'%b"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'


class CompletionsReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def start(self) -> bytes:
        return b""

    def echo(self, choice: CompletionChoice) -> bytes:
        assert choice.echo
        entry = {
            "index": choice.index,
            "text": choice.echo.text,
            "logprobs": self._echoed_logprobs(choice.echo),
        }
        return data_line({**self._envelope(self.chunk_object), "choices": [entry | {"finish_reason": None}]})

    def delta(self, choice: CompletionChoice, deltas: list[Delta]) -> bytes:
        text = "".join([text for _, text in deltas])
        if self.detailed or choice.finish_reason:
            return self.chunk(choice, {"text": text}, token=True, last=True)
        # Even a token without text gets its chunk: load generators time tokens by chunks.
        return _CHUNK % (self.heads[choice.index], orjson.dumps(text))

    def answer(self, choice: CompletionChoice) -> dict[str, Any]:
        return {"text": choice.text(CONTENT)}

    def logprobs(self, scored: Sequence[tuple[Output, int]]) -> dict[str, Any]:
        chosen = [(output.token or 0, finite(output.logprob)) for output, _ in scored]
        return {
            "tokens": [self.spell(token) for token, _ in chosen],
            "token_logprobs": [logprob for _, logprob in chosen],
            "top_logprobs": [
                self._spelled(*output.top_logprobs, own)
                for (output, _), own in zip(scored, chosen, strict=True)
            ],
            "text_offset": [offset for _, offset in scored],
        }

    def _entry(self, choice: CompletionChoice) -> dict[str, Any]:
        entry = super()._entry(choice)
        if echo := choice.echo:
            entry["text"] = echo.text + entry["text"]
            if before := self._echoed_logprobs(echo):
                entry["logprobs"] = {key: column + entry["logprobs"][key] for key, column in before.items()}
        return entry | self.prompt_logprobs(echo)

    def _echoed_logprobs(self, echo: Echo) -> dict[str, list[Any]] | None:
        params = self.completion.params
        if not params.echo or params.sampling.logprobs is None:
            return None
        assert echo.scores
        rows = echo.rows(params.sampling.logprobs)
        best = (self._spelled(*score.top_logprobs, (token, score.logprob)) for token, score in rows)
        return {
            "tokens": serialized(map(self.spell, echo.tokens)),
            "token_logprobs": [None, *serialized(map(finite, echo.scores.logprobs))],
            "top_logprobs": [None, *serialized(best)],
            "text_offset": serialized(echo.offsets(self.completion.model.vocabulary)),
        }

    def _spelled(self, *scores: tuple[int, float]) -> dict[str, float]:
        return {self.spell(token): finite(logprob) for token, logprob in scores}
