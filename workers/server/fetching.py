"""Pages the other way: a source pulls what its next sink already holds, rather than compute it again."""

import itertools
import logging
from functools import partial

from transfer.handoff.handoffs import Handoffs
from transfer.handoff.peer import HandoffFailed
from transfer.pages.reservations import CachedPrefix
from transfer.rpc.tracing import Origin
from workers.api.engine import Engine
from workers.api.request import Request, Sampling
from workers.server.tiering import Tiering

log = logging.getLogger(__name__)


class Fetcher:
    """The holder asks before it reserves pages or opens its lease, so no lease ever waits for a fetch."""

    def __init__(self, engine: Engine, handoffs: Handoffs, tiering: Tiering | None = None) -> None:
        self._engine = engine
        self._handoffs = handoffs
        self._tiering = tiering
        self._ids = map("fetch/{}".format, itertools.count())

    async def fetch(self, cached: CachedPrefix, priority: int, origin: Origin) -> int:
        """Bring a prefix into the cache, if that works. Returns how many tokens its holder had to compute."""
        # A reservation covers all but a request's last token.
        request = Request(
            next(self._ids),
            [*cached.tokens, 0],
            max_tokens=1,
            sampling=Sampling(temperature=0),
            salt=cached.salt,
            priority=priority,
            tenant=origin.tenant,
        )
        useful = self._engine.layout.resume_point(len(cached.tokens))
        # The lease's job will load it.
        if self._tiering and (await self._tiering.find(request)).length >= useful:
            return 0
        if (lacking := self._engine.uncached(request)) <= len(cached.tokens) - useful:
            return 0
        try:
            reserve = partial(self._engine.reserve, request)
            committed = await self._handoffs.pull(cached.address, lacking, reserve, priority, origin)
        except HandoffFailed as failure:
            log.warning(
                "request %r: the fetch from %s failed: %r", origin.request_id, cached.address, str(failure)
            )
            return 0
        self._engine.keep(request, committed)
        return max(0, useful - committed.cached_tokens)
