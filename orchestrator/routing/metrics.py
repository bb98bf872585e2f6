"""The dispatcher's counters, and the gathering of the workers' metrics into one page."""

import re
from collections.abc import Collection, Iterable

import xxhash
from prometheus_client import Counter, Gauge

RETRIES = Counter("baton_request_retries", "Requests that the router resumed after a decode worker failed.")
MIGRATIONS = Counter("baton_migrations", "Running sequences that went on from a leaving worker.")
# Counted here, since such a worker is restarted before its own metrics are next read.
WRONG_WORKERS = Counter("baton_wrong_workers", "Workers that left service since they computed wrongly.")
QUEUED = Gauge("baton_requests_queued", "Requests in the router's queue, by the pool that is full.", ["role"])

MAX_DEPARTED = 64
"""How many workers that have gone keep their counters on the page."""


def reporter(worker_id: str, endpoints: Collection[str]) -> str:
    """The one endpoint whose `/metrics` covers a worker. Few workers move when an endpoint comes or goes.

    Routers that share a port are one endpoint: a scraper cannot choose between them.
    """
    return max(endpoints, key=lambda endpoint: xxhash.xxh3_64_intdigest(f"{endpoint} {worker_id}".encode()))


def merge_expositions(texts: Iterable[str]) -> str:
    """Join Prometheus texts, so that each family has its HELP and TYPE once and its samples together."""
    headers: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for text in texts:
        family = ""
        for line in filter(None, text.split("\n")):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, kind, family, *_ = line.split(" ", 3)
                headers.setdefault(family, {}).setdefault(kind, line)
                samples.setdefault(family, [])
            else:
                samples.setdefault(family, []).append(line)
    return "".join(
        f"{line}\n"
        for family, lines in samples.items()
        for line in (*headers.get(family, {}).values(), *lines)
    )


class LastMetrics:
    """Each worker's latest Prometheus text, so that no sum of counters falls when one is silent or gone."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        """The one that was heard from last comes last."""

    def note(self, worker_id: str, text: str) -> None:
        self._texts.pop(worker_id, None)
        self._texts[worker_id] = text

    def forget_departed(self, present: Collection[str]) -> None:
        """All but the latest `MAX_DEPARTED`."""
        for worker in [worker for worker in self._texts if worker not in present][:-MAX_DEPARTED]:
            del self._texts[worker]

    def texts(self, answered: Collection[str]) -> dict[str, str]:
        """By worker. Those that have not just `answered` lose their gauges, which may no longer be true."""
        return {id: text if id in answered else _without_gauges(text) for id, text in self._texts.items()}


def _without_gauges(text: str) -> str:
    families = re.split(r"(?m)^(?=# HELP )", text)
    return "".join(family for family in families if not re.search(r"(?m)^# TYPE \S+ gauge$", family))
