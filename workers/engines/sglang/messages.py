"""What a worker and SGLang's schedulers, one for each tensor-parallel rank, say to each other.

A *room* is SGLang's word for one request's transfer. Here it numbers each request that SGLang is given,
and is never reused. Commands go to the first rank, and SGLang hands them to all in the same round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transfer.pages.layout import Layout
from transfer.pages.pool import PageCounts
from workers.api.request import Output, Request
from workers.api.work import Work

SOCKET_VARIABLE = "BATON_SGLANG_SOCKET"
"""Where the worker listens. Without it the plug-in does nothing, so other uses of SGLang are not changed."""


@dataclass(frozen=True)
class Submit:
    room: int
    request: Request
    max_tokens: int
    """To generate from here on."""
    cache_key: str
    """Requests share cached pages only if this is equal."""
    handoff: bool
    """Whether its pages go to another worker, or come from one."""


@dataclass(frozen=True)
class Commit:
    """The reserved pages are filled and verified, so it may decode."""

    room: int


@dataclass(frozen=True)
class Drop:
    """The last word on every room. No peer reads or writes its pages, so SGLang may free them."""

    room: int


Command = Submit | Commit | Drop


@dataclass(frozen=True)
class Hello:
    """A rank's first message. Only the plug-in sends it."""

    rank: int
    ranks: int
    address: str
    """Of its `RankService`."""
    layout: Layout
    pool_pages: Mapping[str, int]
    """For each plane."""
    identity: Mapping[str, str]
    max_length: int
    max_sequences: int
    step_tokens: int
    speculates: bool
    on_cpu: bool


@dataclass(frozen=True)
class Failure:
    """A process's last message."""

    detail: str


@dataclass(frozen=True)
class Held:
    """SGLang holds these pages of a room until its `Drop`. No write to them is still queued on the device."""

    room: int
    length: int
    """A source has computed so many tokens, and a sink has room for them."""
    pages: Mapping[str, Sequence[int]]
    """For each plane, those that follow the ones of the room's earlier messages."""
    cached_tokens: int = 0
    written: Sequence[int] = ()
    """On a source, the step that last wrote each of these KV pages.

    The hit does not tell: SGLang also swaps pages that a request has computed for their copies in its cache.
    """


@dataclass(frozen=True)
class Generated:
    room: int
    outputs: Sequence[Output]


@dataclass(frozen=True)
class Load:
    """The counts are since the start."""

    commands: int
    stepping: bool
    running: int
    pages: PageCounts
    prompt_tokens: int
    preemptions: int
    accepted_drafts: int
    rejected_drafts: int
    work: Work


Report = Held | Generated | Load | Failure
"""After its `Hello` a rank sends lists of these. Only the first rank sends `Generated` and `Load`."""
