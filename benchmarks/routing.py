"""The cost of a routing decision among 100 and among 1,000 simulated workers.

Every worker has one popular system prompt cached, and sessions of its own. A decision is the choice of
workers with all of its bookkeeping. Hashing the prompt, which does not depend on the workers, is timed apart.
"""

import random
import statistics
import time
from collections import defaultdict, deque
from dataclasses import replace

import typer

from orchestrator.routing.policy import RouteQuery, RoutingPolicy
from orchestrator.routing.room import Candidate, Ticket
from orchestrator.routing.short_hashes import SLICE_TOKENS, hash_near_end, short_hashes
from transfer.pages.pool import PageCounts
from workers.api.cache_events import CacheEvents
from workers.api.status import WorkerStatus

SIZES = 100, 1000
TARGET = 3
SYSTEM_TOKENS, PROMPT_TOKENS = 2048, 4096
SESSIONS_EACH = 8
PLACES = 64
COLD_SHARE = 0.2


class Simulation:
    def __init__(self, workers: int) -> None:
        self._random, self._policy = random.Random(0), RoutingPolicy()
        self._system = [(length, length) for length in range(64, SYSTEM_TOKENS + 1, 64)]
        self._statuses: dict[str, WorkerStatus] = {}
        self._tickets: defaultdict[str, list[Ticket]] = defaultdict(list)
        self._running: deque[str] = deque()
        self._sessions: list[RouteQuery] = []
        for number in range(workers // 2):
            self._sessions += (sessions := [self._new_session() for _ in range(SESSIONS_EACH)])
            events = CacheEvents(1, [short_hash for query in sessions for _, short_hash in query.hashes])
            for role in ("prefill", "decode"):
                name = f"{role}-{number}"
                status = WorkerStatus(name, role, 0, "", 8192, 0, 0, PageCounts(), True, False, cache=events)
                self._statuses[name] = replace(status, max_sequences=PLACES, step_tokens=2048)
                self._policy.hear(status)
                self._update(name)

    def seconds_each(self, count: int) -> float:
        pick = self._random
        queries = [
            self._new_session() if pick.random() < COLD_SHARE else pick.choice(self._sessions)
            for _ in range(count)
        ]
        began = time.process_time()
        for query in queries:
            self._policy.uncached(query)
            route = self._policy.route(query)
            assert route
            ticket = Ticket(tokens=route.tokens, decode=route.decode, computed_on=route.computed_on)
            ticket.middle = hash_near_end(query.hashes, query.tokens, route.tokens)
            self._policy.note(route, query)
            for worker in (route.decode, route.sources[0]):
                self._tickets[worker].append(ticket)
                self._update(worker)
                self._running.append(worker)
                if len(self._running) > 2 * len(self._statuses):
                    self._tickets[oldest := self._running.popleft()].pop(0)
                    self._update(oldest)
        return (time.process_time() - began) / count

    def _new_session(self) -> RouteQuery:
        own = [
            (length, self._random.getrandbits(64))
            for length in range(SYSTEM_TOKENS + 64, PROMPT_TOKENS + 1, 64)
        ]
        return RouteQuery(
            PROMPT_TOKENS, [*self._system, *own], session=self._random.getrandbits(64), tokens=PROMPT_TOKENS
        )

    def _update(self, worker: str) -> None:
        status, tickets = self._statuses[worker], tuple(self._tickets[worker])
        self._policy.update(worker, Candidate(status, len(tickets), tickets=tickets, places=PLACES))


def main(decisions: int = 1000, rounds: int = 7) -> None:
    simulations = [Simulation(size) for size in SIZES]
    timings = [[simulation.seconds_each(decisions) for simulation in simulations] for _ in range(rounds)]
    few, many = map(statistics.median, zip(*timings, strict=True))
    for size, seconds in zip(SIZES, (few, many), strict=True):
        print(f"a decision among {size:>5,} workers  {seconds * 1e6:7.1f} us")
    print(f"ratio {many / few:.2f} (target: at most {TARGET})")
    tokens = list(range(1 << 20))
    began = time.process_time()
    short_hashes(tokens, b"")
    seconds = time.process_time() - began
    each = seconds * SLICE_TOKENS / len(tokens)
    print(f"hashing {len(tokens):,} tokens  {seconds * 1e3:.0f} ms, in slices of {each * 1e3:.2f} ms")


if __name__ == "__main__":
    typer.run(main)
