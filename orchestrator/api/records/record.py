"""An ended request, as the log and the admin API show it: ids, times and counts, but none of its text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workers.api.admission import Stage

ALWAYS_SHOWN = (Stage.PREPARE, Stage.QUEUE, Stage.PREFILL, Stage.HANDOFF, Stage.DECODE)
_PLAIN = re.compile(r"[\w.,:/@+-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    id: str
    caller_id: str
    key: str
    api: str
    status: int
    ended_at: float
    """On the wall clock."""
    seconds: float
    error: str
    slow: str = ""
    """The stage that delayed it most, if it was slow."""
    first_token_seconds: float | None = None
    stages: Mapping[str, float]
    """Empty if it never reached the queue."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    workers: Sequence[str] = ()
    retries: int = 0
    failures: Sequence[str] = ()

    def line(self) -> str:
        fields = _texts(key=self.key, caller_id=self.caller_id, slow=self.slow, error=self.error)
        if self.first_token_seconds is not None:
            fields.append(f"first_token={self.first_token_seconds:.3f}")
        if self.stages:
            fields += [f"{stage}={seconds:.3f}" for stage, seconds in self.stages.items()]
            fields.append(
                f"prompt_tokens={self.prompt_tokens} cached_tokens={self.cached_tokens} "
                f"output_tokens={self.output_tokens} retries={self.retries}"
            )
            fields += _texts(workers=",".join(self.workers), failures="; ".join(self.failures))
        return " ".join([f"{self.id} {self.api} {self.status} in {self.seconds:.3f} s", *fields])


def slowest_stage(stages: Mapping[str, float], tokens: int, first_token: float, token_gap: float) -> str:
    """Empty unless the delays add up to over `first_token`. Decoding is one only past `token_gap` a token."""
    delays = {**stages, Stage.DECODE: max(0.0, stages.get(Stage.DECODE, 0.0) - tokens * token_gap)}
    return str(max(delays, key=delays.__getitem__)) if sum(delays.values()) > first_token else ""


def _texts(**texts: str) -> list[str]:
    """Quoted where needed, so that no text can end the line or pass for another field."""
    return [
        f"{name}={text if _PLAIN.fullmatch(text) else json.dumps(text)}"
        for name, text in texts.items()
        if text
    ]
