"""A streamed answer, put together from its chunks."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

_REASONING = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
# JSON has no infinity, so servers send null or a huge number for an impossible token.
_LEAST_LOGPROB = -100.0


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True)
class Scored:
    token: str
    logprob: float
    top: dict[str, float]


@dataclass
class Answer:
    began: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each chunk with a token in it came."""
    content: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    scored: list[Scored] = field(default_factory=list)
    finish: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    status: int | None = None
    """None if no reply came."""
    error: str | None = None
    turned_away: int = 0
    """How often the server asked us to come back later."""
    busy: bool = False
    """It was still asking when the time ran out."""

    @property
    def tokens(self) -> int:
        return len(self.arrivals) if self.completion_tokens is None else self.completion_tokens

    def take(self, chunk: Json, now: float) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = complaint(chunk)
            return
        counted = self.completion_tokens or 0
        self._take_usage(usage := chunk.get("usage") or {})
        for choice in chunk.get("choices") or ():
            grew = self._take_delta(choice.get("delta") or choice.get("message") or {}, choice.get("text"))
            self.scored += map(_scored, (choice.get("logprobs") or {}).get("content") or ())
            self.finish = choice.get("finish_reason") or self.finish
            # A token may have no text, or come in several chunks. Only a running count shows either.
            running = int(usage.get("completion_tokens") or 0)
            repeats = 0 < running <= len(self.arrivals)
            if (grew and not repeats) or (not self.finish and running > counted):
                self.arrivals.append(now)

    def _take_usage(self, usage: Json) -> None:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens")}
        counts["cached_tokens"] = usage.get("prompt_cache_hit_tokens") if cached is None else cached
        for name, count in counts.items():
            if count is not None:
                setattr(self, name, int(count))

    def _take_delta(self, delta: Json, text: str | None) -> bool:
        content = delta.get("content") or text or ""
        # Some servers send the same reasoning under two names.
        reasoning = next((delta[key] for key in _REASONING if delta.get(key)), "")
        self.content += content
        self.reasoning += reasoning
        for part in (calls := delta.get("tool_calls") or ()):
            function = part.get("function") or {}
            name, index = function.get("name") or "", part.get("index")
            if index is None:
                index = len(self.calls) - (not name)
            call = self.calls.setdefault(index, Call())
            call.name += "" if name == call.name else name
            call.arguments += function.get("arguments") or ""
        return bool(content or reasoning or calls)


def complaint(body: Any) -> str:
    """The message in an error's JSON."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return str(body)


def _scored(entry: Json) -> Scored:
    top: dict[str, float] = {}
    for other in entry.get("top_logprobs") or ():
        top.setdefault(_token(other), _logprob(other))
    return Scored(_token(entry), _logprob(entry), top)


def _token(entry: Json) -> str:
    """By its bytes if there are any, since all parts of a character have the same text."""
    data = entry.get("bytes")
    return bytes(list(data)).decode(errors="backslashreplace") if data else str(entry["token"])


def _logprob(entry: Json) -> float:
    value = entry.get("logprob")
    return _LEAST_LOGPROB if value is None else max(_LEAST_LOGPROB, float(value))
