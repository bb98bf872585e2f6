"""What each key is using on this router, held against its limits. Kept by name, so an edit resets nothing."""

import asyncio
import math
import time
from collections.abc import Callable

from orchestrator.api import metrics
from orchestrator.api.errors import ApiError
from orchestrator.api.keys.caller import Caller
from orchestrator.api.records.record import RequestRecord

HASTY_SECONDS = 1.0
"""A key that is refused again so soon has not waited as it was told."""
PAUSE_SECONDS = 0.25
"""Such a refusal comes this late, so that a client's tight loop cannot keep the router busy."""


class Account:
    """A leaky bucket: tokens that were used drain away at the rate of the limit."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.requests = 0
        self.limit = 0
        """Tokens a minute. 0 for none."""
        self._refused_at = -math.inf
        self._clock = clock
        self._tokens = 0.0
        self._drained_at = clock()

    def note_refusal(self) -> float:
        """Returns the seconds since the one before."""
        before, self._refused_at = self._refused_at, self._clock()
        return self._refused_at - before

    def set_limit(self, limit: int) -> None:
        """What the old limit allowed uses a lower one up at most, and a debt takes no longer to make up."""
        used = self.used()
        self._tokens = min(used, limit * max(1.0, used / self.limit)) if self.limit else 0.0
        self.limit = limit

    def used(self) -> float:
        now = self._clock()
        self._tokens = max(0.0, self._tokens - (now - self._drained_at) * self.limit / 60)
        self._drained_at = now
        return self._tokens

    def charge(self, tokens: int) -> None:
        self._tokens = max(0.0, self.used() + tokens)


class Meter:
    """One request's part of its key's account. Always `close` it."""

    def __init__(self, caller: Caller, account: Account) -> None:
        self._caller, self._account = caller, account
        self._admitted = False
        self._charged = 0

    async def admit(self, *, uses_tokens: bool) -> None:
        """Before its body is read. Raises `ApiError`, with 429."""
        account, limit = self._account, self._caller.max_requests
        try:
            if uses_tokens:
                self.check_tokens()
            if limit and account.requests >= limit:
                problem = f"is at its limit of requests at once, {limit}. Retry when one has ended."
                raise self._refusal("max_requests", problem, 1)
        except ApiError:
            if account.note_refusal() < HASTY_SECONDS:
                await asyncio.sleep(PAUSE_SECONDS)
            raise
        account.requests += 1
        self._admitted = True

    def check_tokens(self) -> None:
        """Raises `ApiError`. A request may start while a token is left, so none is too large for good."""
        limit = self._account.limit
        if limit and (over := self._account.used() - limit + 1) > 0:
            seconds = math.ceil(over * 60 / limit)
            problem = f"has used up its {limit} tokens a minute. Retry in {seconds} s."
            raise self._refusal("tokens_per_minute", problem, seconds)

    def set_tokens(self, tokens: int) -> None:
        """All that the request has used so far."""
        if self._account.limit:
            self._account.charge(tokens - self._charged)
            self._charged = tokens

    def close(self, record: RequestRecord) -> None:
        """A request that fails before its first token costs nothing. One whose client hangs up does."""
        self._account.requests -= self._admitted
        free = bool(record.error) and not record.output_tokens
        self.set_tokens(0 if free else record.prompt_tokens + record.output_tokens)
        if name := self._caller.tenant:
            metrics.KEY_REQUESTS.labels(name, record.status).inc()
            if not free:
                metrics.KEY_TOKENS.labels(name, "input").inc(record.prompt_tokens)
                metrics.KEY_TOKENS.labels(name, "cached").inc(record.cached_tokens)
                metrics.KEY_TOKENS.labels(name, "output").inc(record.output_tokens)

    def _refusal(self, limit: str, problem: str, seconds: int) -> ApiError:
        metrics.KEY_LIMITED.labels(self._caller.tenant, limit).inc()
        message = f"The API key {self._caller.tenant!r} {problem}"
        return ApiError(429, message, code="rate_limit_exceeded", retry_after=seconds)


class Quotas:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, Account] = {}

    def meter(self, caller: Caller) -> Meter:
        if not (account := self._accounts.get(caller.tenant)):
            account = self._accounts[caller.tenant] = Account(self._clock)
            if caller.tenant:
                metrics.KEY_IN_FLIGHT.labels(caller.tenant).set_function(lambda: account.requests)
        if (limit := caller.tokens_per_minute or 0) != account.limit:
            account.set_limit(limit)
        return Meter(caller, account)
