"""The dispatcher's counters, and the gathering of the workers' metrics into one page."""

from collections.abc import Collection, Iterable

import xxhash
from prometheus_client import Counter

RETRIES = Counter("baton_request_retries", "Requests that the router resumed after a decode worker failed.")
MIGRATIONS = Counter("baton_migrations", "Running sequences that went on from a leaving worker.")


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
