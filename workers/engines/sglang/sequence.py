"""What the engine keeps for each request in SGLang, and how a request's settings reach its source."""

import asyncio
from dataclasses import dataclass, field, replace

from google.protobuf.message import DecodeError

from protos import worker_pb2 as pb
from transfer.pages.layout import PageTable
from transfer.pages.reservations import PrefillJob
from workers.api.request import Request
from workers.api.wire import decode_start, encode_start
from workers.engines.base.sequence import Sequence
from workers.engines.sglang.holds import Numbers


@dataclass(eq=False)
class SglangSequence(Sequence):
    asked: Request
    """What SGLang is asked. For a job, the sink's request, whose first token the source draws."""
    room: int
    compiling: asyncio.Task[None] | None = None
    """Gives each rank its grammar. None once SGLang has taken that."""
    submitting: asyncio.Task[None] | None = None
    refusal: str = ""
    """Why SGLang ended it before it had a reservation."""
    computed: int = 0
    tables: dict[str, PageTable] = field(default_factory=dict)
    held: dict[str, Numbers] = field(default_factory=dict)
    """A job's pages in each plane."""
    written: list[int] = field(default_factory=list)
    """For each of a job's KV pages, the step that wrote it."""

    @property
    def length(self) -> int:
        return len(self.asked.prompt) + len(self.asked.generated)


def encode_sampling(request: Request) -> bytes:
    """All but the prompt, which travels anyway."""
    return encode_start(replace(request, prompt=()), ()).SerializeToString()


def job_request(job: PrefillJob) -> Request:
    """Raises `ValueError`."""
    try:
        request = decode_start(pb.Start.FromString(job.sampling))
    except DecodeError as error:
        raise ValueError(f"the sink's sampling settings cannot be read: {error}") from None
    tokens = job.prefix.tokens
    end = max(0, len(tokens) - len(request.generated))
    return replace(
        request, prompt=tokens[:end], generated=tokens[end:], salt=job.prefix.salt, tenant=job.tenant
    )
