"""What a source and a sink say to each other. protos/handoff.proto documents the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class LeaseId(NamedTuple):
    sink: str
    serial: int

    def __str__(self) -> str:
        return f"{self.sink}/{self.serial}"


class Terms(NamedTuple):
    """What a handshake settled."""

    version: int
    source: str
    fingerprint: str


class Cause(StrEnum):
    """Why a handoff ended without a commit."""

    CANCELLED = "cancelled"
    BUSY = "busy"
    """No pages to spare: in the source's pool, or in the sink's share for this source."""
    MISMATCH = "mismatch"
    """The peers differ in version or fingerprint, or the source has restarted."""
    UNREACHABLE = "unreachable"
    SILENT = "silent"
    """The source, or a read from it, made no progress in time."""
    LAPSED = "lapsed"
    """The lease had ended, or a page had changed, before the commit."""
    READ_FAILED = "read_failed"
    DAMAGED = "damaged"
    """What arrived does not match its digest."""
    FAILED = "failed"
    """The engine failed, or the peer broke the protocol."""


@dataclass(frozen=True, slots=True)
class Open:
    lease: LeaseId
    terms: Terms
    oldest_open: int
    tokens: Sequence[int]
    salt: bytes
    wanted: Mapping[str, Sequence[int]]
    priority: int
    tenant: str = ""
    next_token: int | None = None
    sampling: bytes = b""


@dataclass(frozen=True, slots=True)
class Offer:
    lease: LeaseId
    number: int
    plane: str
    indexes: Sequence[int]
    pages: Sequence[int]
    generations: Sequence[int]
    digests: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Commit:
    lease: LeaseId
    generations: Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Confirm:
    lease: LeaseId
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Abort:
    lease: LeaseId
    cause: Cause
    detail: str = ""


ToSource = Open | Commit | Abort
ToSink = Offer | Confirm | Abort
