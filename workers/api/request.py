"""What a router asks of a worker, and what it gets back. Token ids only; no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import compress

from workers.api.admission import Admission
from workers.api.scores import PromptScores

FEATURES = ("min_p", "min_tokens", "thinking_budget", "prompt_logprobs")
"""The fields that older workers would ignore. A worker's status lists those that it honours."""


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    """Unsigned, 64 bits. Each draw is keyed by it and by the position, so any worker can resume a request."""
    logprobs: int | None = None
    """If set, report each token's logprob under the model's own distribution, and this many of the best."""
    min_p: float = 0.0
    """No token is drawn that is less than this many times as likely as the best, after the temperature."""
    unseeded: bool = False
    """The client gave no seed, so an engine may draw in its own way, if that is faster."""


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Reasoning that is still open after `tokens` tokens of the answer is closed."""

    tokens: int
    opening: str
    """Reasoning is open if the answer starts with this text, which is empty if the prompt has opened it."""
    closing: str
    closing_tokens: Sequence[int]


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int
    """The most tokens in the answer, `generated` included."""
    sampling: Sampling = Sampling()
    stop_tokens: Sequence[int] = ()
    generated: Sequence[int] = ()
    """The answer so far, when a request resumes. Penalties and the grammar's state are rebuilt from it."""
    grammar: str | None = None
    """An llguidance grammar that the whole answer must follow."""
    salt: bytes = b""
    """Requests share cached pages only if their salts are equal."""
    priority: int = 0
    """Lower runs sooner."""
    tenant: str = ""
    """Whose request it is. Names an API key, and is no secret; empty where there are no keys."""
    traceparent: str = ""
    """The router's span, as W3C's header. Empty while tracing is off."""
    session: str = ""
    """The client's name for its conversation. A hint to the router, which does not pass it on."""
    rank: int = 0
    """Lower leaves the router's queue sooner, whatever the tenant. The router does not pass it on."""
    moved: bool = False
    """It comes from a leaving worker, which is its first source and has kept its pages."""
    min_tokens: int = 0
    """No stop token is drawn until the answer has this many tokens, unless the grammar allows no other."""
    thinking_budget: ThinkingBudget | None = None
    prompt_logprobs: int | None = None
    """If set, score the prompt's tokens, with this many of the best for each."""

    @property
    def is_constrained(self) -> bool:
        """Whether some tokens may be forbidden, so that it needs a matcher."""
        too_short = len(self.generated) < self.min_tokens and bool(self.stop_tokens)
        return self.grammar is not None or self.thinking_budget is not None or too_short

    @property
    def scores_prompt(self) -> bool:
        """Pages hold no logits, so such a request can use neither a handoff nor the prefix cache."""
        return self.prompt_logprobs is not None and not self.generated

    @property
    def features(self) -> frozenset[str]:
        """Those of `FEATURES` that its worker must have."""
        used = self.sampling.min_p, self.min_tokens, self.thinking_budget, self.prompt_logprobs is not None
        return frozenset(compress(FEATURES, used))


class Finish(StrEnum):
    STOP = "stop"
    """The output's token is a stop token, or completes the grammar."""
    LENGTH = "length"
    INVALID = "invalid"
    """No worker could serve the request, such as for a bad grammar. There is no token."""
    ERROR = "error"
    """This worker failed; another may succeed. There is no token."""
    DISCARD = "discard"
    """Any tokens that this worker has given the answer may be wrong. There is no token."""
    MOVED = "moved"
    """The worker has stopped at the router's word, for another to go on. There is no token."""


NOT_FINITE = "the model's logits are not finite; check its weights, or use a wider dtype"
"""The one error of an output that shows a wrong computation."""


@dataclass(slots=True)
class Output:
    """One token of one request, or its failure."""

    request_id: str
    token: int | None
    finish: Finish | None = None
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()
    cached_tokens: int = 0
    """On a request's first output: prompt tokens that no worker computed anew."""
    overruled: bool = False
    """The grammar forbade the model's first choice."""
    error: str = ""
    prompt_scores: PromptScores | None = None
    """With the first token of a request that `scores_prompt`."""
    admission: Admission | None = field(default=None, compare=False, repr=False)
    """On a request's first output. The engine gives its own part, which the worker completes."""
