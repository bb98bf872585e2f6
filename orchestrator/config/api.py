"""The HTTP side's settings, as plain data. The orchestrator's config validates and documents them."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ApiSettings:
    model: str
    """A hub name or a folder."""
    served_model_name: str | None = None
    model_alias: tuple[str, ...] = ()
    """Further names that requests may use, in which `*` stands for any text."""
    profile: str | None = None
    """None chooses the chat format from the checkpoint."""
    tool_format: str = "auto"
    default_thinking: bool = True
    default_effort: Literal["low", "high", "max"] | None = None
    """None is the model's own."""
    cors_origins: tuple[str, ...] = ()
    """As browsers write them in `Origin`, or `*`."""
    checkpoint_sampling: bool = False
    """Take the sampling fields that a request leaves out from the checkpoint's generation config."""
    max_body_bytes: int = 32 * 1024 * 1024
    max_json_depth: int = 64
    keep_alive_seconds: float = 10.0
    """A stream that is silent for this long gets a comment."""
    log_raw_output: bool = False
    """Log each malformed answer's text and tools, for `baton parse` to replay."""
    target_first_token_seconds: float = 2.0
    target_token_gap_seconds: float = 0.05
    """By these two, a request is slow or not."""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    keys_file: str | None = None
    admin_key: str = field(default="", repr=False)
    on_loopback: bool = True
    """Whether only this host can reach the port."""
    revision: str | None = None
