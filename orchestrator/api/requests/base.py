"""What the bodies of all APIs share: the model's name, and how to sample and when to stop."""

import hashlib
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator
from pydantic_core import PydanticCustomError

from orchestrator.api.completion.params import CompletionParams, RawPrompts
from orchestrator.api.requests.content import EFFORTS, NO_TEMPLATE_ARGUMENTS, TemplateArguments
from orchestrator.api.requests.extensions import UnsupportedExtensions
from orchestrator.api.requests.limits import LimitFields
from orchestrator.api.requests.structured import StructuredFields
from orchestrator.api.requests.validation import (
    Array,
    Object,
    explained,
    integer,
    invalid,
    not_supported,
    number,
)
from orchestrator.chat.conversation import Conversation, Effort, EffortName
from orchestrator.config.api import ApiSettings
from orchestrator.config.sampling import RANGES
from workers.api.request import Sampling

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024


def _token_limit(limit: int) -> int:
    """llama.cpp's clients write -1 for no limit but the context."""
    if limit == 0:
        raise ValueError
    return sys.maxsize if limit == -1 else limit


MaxTokens = Annotated[
    int,
    integer(-1),
    AfterValidator(_token_limit),
    explained("must be a positive integer, or -1 for no limit"),
]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    _Stop | Annotated[Array[_Stop], Field(max_length=MAX_STOPS)],
    explained(f"must be at most {MAX_STOPS} strings, each of at most {MAX_STOP_LENGTH} characters"),
]


class Body(Object):
    model: str = ""


class ConversationBody(Body, StructuredFields):
    """The fields that make the prompt. Counting or showing a prompt needs no others."""

    chat_template_kwargs: TemplateArguments = NO_TEMPLATE_ARGUMENTS
    _settings: ApiSettings | None = None

    def model_post_init(self, context: ApiSettings | None) -> None:
        self._settings = context

    @abstractmethod
    def to_conversation(self) -> Conversation:
        """Raises `InvalidRequest`."""

    def _thinking(self, switch: bool | None, effort: EffortName) -> tuple[bool, Effort | None]:
        """Whether to think, and how hard. The operator's defaults settle what the request leaves open."""
        defaults = self._settings or ApiSettings
        if switch is None:
            switch = effort != "none" if effort else defaults.default_thinking
        return switch, EFFORTS[effort] or defaults.default_effort


class SamplingBody(Body, LimitFields, UnsupportedExtensions):
    """A body that asks the workers for tokens."""

    stream: bool = False
    temperature: Annotated[float, number(*RANGES["temperature"])] = 1.0
    top_p: Annotated[float, number(*RANGES["top_p"])] = 1.0
    top_k: Annotated[int, integer(-1)] = 0
    min_p: Annotated[float, number(*RANGES["min_p"])] = 0.0
    presence_penalty: Annotated[float, number(*RANGES["presence_penalty"])] = 0.0
    frequency_penalty: Annotated[float, number(*RANGES["frequency_penalty"])] = 0.0
    repetition_penalty: Annotated[float, number(*RANGES["repetition_penalty"])] = 1.0
    logit_bias: Mapping[str, Annotated[float, number(-100, 100)] | None] = {}
    seed: Annotated[int, integer()] | None = None
    stop_token_ids: Annotated[
        Array[int],
        Field(max_length=MAX_STOPS),
        explained(f"must be an array of at most {MAX_STOPS} token ids"),
    ] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: Annotated[int, integer(-(2**31), 2**31 - 1)] | None = None
    prompt_cache_key: str = ""
    truncate_prompt_tokens: MaxTokens | None = None
    prompt_logprobs: Annotated[int, integer(0, MAX_LOGPROBS)] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """pydantic's own limit applies only after every value has been validated."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise PydanticCustomError("invalid", f"may hold at most {MAX_BIASES} tokens")
        return biases

    @abstractmethod
    def to_params(self, vocab_size: int) -> CompletionParams:
        """Raises `InvalidRequest`."""

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """The same, with these values for the fields that the caller left out."""
        unset = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        return self.model_copy(update=unset) if unset else self

    def _params(
        self,
        source: Conversation | RawPrompts,
        vocab_size: int,
        *,
        max_tokens: int | None,
        stop: str | Sequence[str],
        n: int = 1,
        logprobs: int | None = None,
        budgets: Sequence[int] = (),
        echo: bool = False,
    ) -> CompletionParams:
        """The keywords are what the APIs spell differently."""
        if self.prompt_logprobs is not None and not isinstance(self, ChoicesBody):
            raise not_supported("prompt_logprobs")
        if self.prompt_logprobs is not None and self.stream:
            raise invalid("prompt_logprobs", "has no place in a stream. Set `stream` to false")
        biased = [int(key) if key.isdecimal() and len(key) < 20 else -1 for key in self.logit_bias]
        check_token_ids("logit_bias", biased, vocab_size)
        check_token_ids("stop_token_ids", self.stop_token_ids, vocab_size)
        return CompletionParams(
            source=source,
            sampling=Sampling(
                temperature=self.temperature,
                # The smallest nucleus is the best token alone.
                top_k=min(max(self.top_k, 0), vocab_size) if self.top_p else 1,
                top_p=self.top_p or 1.0,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repetition_penalty,
                logit_bias={t: bias or 0.0 for t, bias in zip(biased, self.logit_bias.values(), strict=True)},
                logprobs=logprobs,
                min_p=self.min_p,
            ),
            seed=self.seed,
            n=n,
            max_tokens=max_tokens,
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            salt=hashlib.sha256(self.cache_salt.encode()).digest() if self.cache_salt else b"",
            session=self.prompt_cache_key,
            min_tokens=self.least_tokens(max_tokens),
            keep_stop=self.include_stop_str_in_output or self.no_stop_trim,
            thinking_budget=self.smallest_budget(*budgets),
            echo=echo,
            max_prompt_tokens=self.truncate_prompt_tokens,
            prompt_logprobs=self.prompt_logprobs,
        )


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(SamplingBody):
    """What Completions and Chat Completions share."""

    n: Annotated[int, integer(1, MAX_CHOICES)] = 1
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    stop: Stops = ()
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


def without_overridden(sent: Any, field: str, *, by: str) -> Any:
    """Of two spellings only one is read, so the other may hold a client's placeholder, such as 0."""
    return {**sent, field: None} if isinstance(sent, dict) and sent.get(by) is not None else sent


def check_token_ids(param: str, tokens: Sequence[int], vocab_size: int) -> None:
    if tokens and not (min(tokens) >= 0 and max(tokens) < vocab_size):
        raise invalid(param, f"must hold token ids, from 0 to {vocab_size - 1}")
