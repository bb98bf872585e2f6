"""Shares two builder processes among a router's requests, so that no costly schema holds up a cheap one.

The main builder takes any build, and gives it the full time. While it is busy, the quick builder gives each
new build a short time, and leaves those that need more to the main one.
"""

import sys
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from orchestrator.chat.grammar import cost
from orchestrator.chat.grammar.builder import CompilerUnavailable, Order, Outcome, OutOfTime
from orchestrator.chat.grammar.builder_client import BuilderClient
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.text.cache import TenantCache

MAX_SCHEMA_CHARACTERS = 8 << 20
CACHE_BYTES = 64 << 20


@dataclass(frozen=True)
class CompilerLimits:
    memory_bytes: int = 512 << 20
    """The address space of one build."""
    cpu_seconds: float = 5.0
    quick_cpu_seconds: float = 0.25
    deadline_seconds: float = 30.0
    """From the request to the grammar, the wait for a builder included."""


@dataclass(eq=False)
class _Build:
    tenant: str
    spec: GrammarSpec
    deadline: float
    cost_class: int
    futures: set[Future[str]] = field(default_factory=set)
    """One for each request that still wants the grammar."""
    running: bool = False
    needs_full_time: bool = False

    def rank(self, last_served: dict[str, float]) -> tuple[float, int]:
        """Tenants alternate. Of one tenant's builds, the one that looks cheapest goes first."""
        return last_served.get(self.tenant, 0), self.cost_class


class GrammarCompiler:
    """Safe to share between threads and event loops."""

    def __init__(self, limits: CompilerLimits) -> None:
        self._limits = limits
        self._cache: TenantCache[GrammarSpec, str] = TenantCache(CACHE_BYTES)
        self._changed = threading.Condition()
        self._builds: dict[tuple[str, GrammarSpec], _Build] = {}
        self._main_is_busy = False
        self._threads: list[threading.Thread] = []
        self._closed = False

    def start(self) -> None:
        """Starts the processes, which the first grammar would otherwise wait for."""
        with self._changed:
            if not self._threads:
                for quick in (False, True):
                    thread = threading.Thread(target=self._work, args=[quick], name="grammars", daemon=True)
                    self._threads.append(thread)
                    thread.start()

    def submit(self, spec: GrammarSpec, tenant: str) -> Future[str]:
        """Never blocks. The future fails with `InvalidRequest` or `CompilerUnavailable`.

        It can be cancelled until it is done. A build that no request wants any more is killed.
        """
        future: Future[str] = Future()
        if len(spec.schemas) > MAX_SCHEMA_CHARACTERS:
            future.set_exception(spec.subject.refusal(f"it is over {MAX_SCHEMA_CHARACTERS >> 20} MiB"))
            return future
        if (grammar := self._cache.get(tenant, spec)) is not None:
            future.set_result(grammar)
            return future
        self.start()
        deadline = time.monotonic() + self._limits.deadline_seconds
        new = _Build(tenant, spec, deadline, cost.estimate(spec.schemas).bit_length())
        with self._changed:
            build = self._builds.setdefault((tenant, spec), new)
            build.futures.add(future)
            future.add_done_callback(lambda _: self._withdraw(build, future))
            self._changed.notify_all()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for build in list(self._builds.values()):
                self._finish(build, CompilerUnavailable("The server is stopping. Retry shortly."))
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _withdraw(self, build: _Build, future: Future[str]) -> None:
        with self._changed:
            build.futures.discard(future)
            if not build.futures:
                self._forget(build)

    def _forget(self, build: _Build) -> None:
        if self._builds.get((build.tenant, build.spec)) is build:
            del self._builds[build.tenant, build.spec]

    def _work(self, quick: bool) -> None:
        limits, client = self._limits, None
        cpu_seconds = limits.quick_cpu_seconds if quick else limits.cpu_seconds
        last_served: dict[str, float] = {}
        with suppress(OSError):  # The first build tries again, and reports it.
            client = BuilderClient()
        while build := self._take(quick, last_served):
            outcome: Outcome
            try:
                if client is None or not client.alive:
                    client = BuilderClient()
                order = Order(build.spec, cpu_seconds, limits.memory_bytes)
                goes_on = partial(self._goes_on, build, quick, last_served)
                outcome = client.build(order, build.deadline - time.monotonic(), goes_on)
            except Exception as error:  # This thread must outlive any one build.
                outcome = CompilerUnavailable(
                    f"The request's schemas could not be compiled ({error}). Retry."
                )
            last_served[build.tenant] = time.monotonic()
            self._settle(build, outcome, quick)
        if client:
            client.close()

    def _take(self, quick: bool, last_served: dict[str, float]) -> _Build | None:
        with self._changed:
            while not self._closed:
                waiting = self._waiting()
                ready = [b for b in waiting if not quick or (self._main_is_busy and not b.needs_full_time)]
                if ready:
                    # The quick one takes the newest, so that a request does not wait out a burst before it.
                    build = min(reversed(ready) if quick else ready, key=lambda b: b.rank(last_served))
                    build.running = self._main_is_busy = True
                    self._changed.notify_all()
                    return build
                self._changed.wait(min(b.deadline for b in waiting) - time.monotonic() if waiting else None)
        return None

    def _goes_on(self, build: _Build, quick: bool, last_served: dict[str, float]) -> bool:
        """Even the short time is long on a busy host, so the quick builder yields to a cheaper build."""
        with self._changed:
            new = [b for b in self._builds.values() if quick and not b.running and not b.needs_full_time]
            return bool(build.futures) and not any(
                b.cost_class < build.cost_class and b.rank(last_served) < build.rank(last_served) for b in new
            )

    def _waiting(self) -> list[_Build]:
        """Those past their deadline fail here."""
        now = time.monotonic()
        for build in [b for b in self._builds.values() if not b.running and b.deadline <= now]:
            self._finish(
                build, CompilerUnavailable("Too many schemas are waiting to be compiled. Retry shortly.")
            )
        return [build for build in self._builds.values() if not build.running]

    def _settle(self, build: _Build, outcome: Outcome, quick: bool) -> None:
        if isinstance(outcome, str):
            size = sys.getsizeof(build.spec.schemas) + sys.getsizeof(outcome)
            self._cache.put(build.tenant, build.spec, outcome, size)
        with self._changed:
            if not quick:
                self._main_is_busy = False
            if outcome is None or (quick and isinstance(outcome, OutOfTime)):
                build.running, build.needs_full_time = False, outcome is not None
                self._changed.notify_all()
            else:
                self._finish(build, outcome)

    def _finish(self, build: _Build, outcome: str | Exception) -> None:
        self._forget(build)
        for future in list(build.futures):
            with suppress(InvalidStateError):  # It is being cancelled.
                if isinstance(outcome, str):
                    future.set_result(outcome)
                else:
                    future.set_exception(outcome)
