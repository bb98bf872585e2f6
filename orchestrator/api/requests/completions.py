"""OpenAI's Completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import model_validator

from orchestrator.api.completion.params import CompletionParams, RawPrompts
from orchestrator.api.requests.base import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    ChoicesBody,
    MaxTokens,
    check_token_ids,
    without_overridden,
)
from orchestrator.api.requests.content import ChatOutputFormat, PlainFormat
from orchestrator.api.requests.structured import StructuredFields
from orchestrator.api.requests.validation import (
    Array,
    explained,
    integer,
    invalid,
    not_supported,
    unsupported,
)

_DEFAULT_MAX_TOKENS = 16
_MaxTokensOrZero = Annotated[
    MaxTokens | Annotated[int, integer(0, 0)], explained("must be a count of tokens, or -1 for no limit")
]


class CompletionsBody(ChoicesBody, StructuredFields):
    prompt: Annotated[
        str | Array[int] | Array[str | Array[int]],
        explained("must be a string, an array of token ids, or an array of either"),
    ]
    add_special_tokens: bool = True
    logprobs: Annotated[
        Annotated[int, integer(0, MAX_LOGPROBS)] | Literal[False],
        explained(f"must be an integer from 0 to {MAX_LOGPROBS}"),
    ] = False
    best_of: Any = None
    max_tokens: _MaxTokensOrZero | None = None
    echo: bool = False
    suffix: Annotated[None, unsupported("")] = None
    prompt_embeds: Annotated[None, unsupported()] = None
    response_format: ChatOutputFormat = PlainFormat()

    @model_validator(mode="before")
    @staticmethod
    def _one_limit(sent: Any) -> Any:
        return without_overridden(sent, "max_completion_tokens", by="max_tokens")

    def to_params(self, vocab_size: int) -> CompletionParams:
        if self.best_of not in (None, self.n):
            raise not_supported("best_of")
        response = self.only_format(self.response_format.to_format())
        return self._params(
            RawPrompts(self._prompts(vocab_size), self.add_special_tokens, response),
            vocab_size,
            max_tokens=self._limit(),
            stop=self.stop,
            n=self.n,
            logprobs=None if self.logprobs is False else self.logprobs,
            echo=self.echo,
        )

    def _limit(self) -> int:
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise invalid("max_tokens", "must be at least 1, unless `echo` or `prompt_logprobs` is set")
        default = self.max_completion_tokens or _DEFAULT_MAX_TOKENS
        return default if self.max_tokens is None else self.max_tokens

    def _prompts(self, vocab_size: int) -> Sequence[str | Sequence[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = cast(Sequence[str | Sequence[int]], [self.prompt] if single else self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"and `n` may ask for at most {MAX_CHOICES} choices in all")
        for prompt in prompts:
            if not isinstance(prompt, str):
                check_token_ids("prompt", prompt, vocab_size)
        return prompts
