"""OpenAI's Completions."""

from collections.abc import Sequence
from typing import Any

import orjson

from orchestrator.api.completion.choice import CONTENT, CompletionChoice, Delta
from orchestrator.api.replies.openai import ChoicesReply, finite
from workers.api.request import Output

_CHUNK = b'%b"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'


class CompletionsReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def start(self) -> bytes:
        return b""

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
                {self.spell(token): finite(logprob) for token, logprob in (*output.top_logprobs, own)}
                for (output, _), own in zip(scored, chosen, strict=True)
            ],
            "text_offset": [offset for _, offset in scored],
        }
