"""Tells routers what a worker's cache tiers hold, and operators how they do."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from transfer.tiers.store import KEY_BYTES, Address, BlockShape, TierStore
from workers.api.cache_events import CacheEvents, Journal, hash_spacing
from workers.api.tier_status import TierStatus

_SURVEY_SECONDS = 1.0, 60.0
"""The least and the most between two surveys."""
_SURVEY_SHARE = 0.01
"""Of one core."""


class _Announcer:
    """A tier holds far more than a pool, so it names fewer prefixes: 8 to a doubling, and each run's last."""

    def __init__(self, shape: BlockShape) -> None:
        self._tokens = shape.tokens
        # Only a window makes a hit. But where few windows have a short hash, the runs must stand for them.
        self._windows = shape.slides and shape.tokens % hash_spacing(2**32) == 0
        self._lock = threading.Lock()
        self._journal = Journal()
        self._named: dict[Address, list[bytes]] = {}

    def hear(self, address: Address, keys: bytes | None) -> None:
        if address.is_window != self._windows:
            return
        named = self._chosen(address, keys) if keys else {}
        with self._lock:
            for key in self._named.pop(address, ()):
                self._journal.evict(key)
            for key, length in named.items():
                self._journal.store(key, length)
            if named:
                self._named[address] = list(named)

    def since(self, cursor: int) -> CacheEvents:
        with self._lock:
            return self._journal.since(cursor)

    def _chosen(self, address: Address, keys: bytes) -> dict[bytes, int]:
        first = address.start + (not address.is_window)
        lengths = ((i, (first + i) * self._tokens) for i in range(len(keys) // KEY_BYTES))
        hashed = [(i, length) for i, length in lengths if length % hash_spacing(length) == 0]
        sparse = [(i, length) for i, length in hashed if length % 2 ** max(0, length.bit_length() - 4) == 0]
        return {keys[i * KEY_BYTES : (i + 1) * KEY_BYTES]: length for i, length in sparse + hashed[-1:]}


class TierReports(Collector):
    def __init__(self) -> None:
        self._stores: Sequence[TierStore] = ()
        self._announcers: dict[str, _Announcer] = {}
        self._stopped = threading.Event()

    def start(self, stores: Sequence[TierStore]) -> None:
        """Before their first write. What a folder already holds is found on a thread, after a moment."""
        self._stores = stores
        for store in stores:
            announcer = self._announcers[store.name] = _Announcer(store.shape)
            store.on_change = announcer.hear
        if stores:
            threading.Thread(target=self._keep_surveying, name="baton-tier-survey", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def statuses(self) -> tuple[TierStatus, ...]:
        return tuple(map(_status, self._stores))

    def events(self, cursors: Mapping[str, int]) -> dict[str, CacheEvents]:
        return {name: each.since(cursors[name]) for name, each in self._announcers.items() if name in cursors}

    def collect(self) -> Iterator[Metric]:
        tier = ["tier"]
        used = GaugeMetricFamily("baton_tier_bytes", "Bytes that a cache tier holds.", labels=tier)
        limit = GaugeMetricFamily("baton_tier_limit_bytes", "The most that it may hold.", labels=tier)
        asked = CounterMetricFamily("baton_tier_asked_tokens", "Prompt tokens looked up there.", labels=tier)
        hits = CounterMetricFamily("baton_tier_hit_tokens", "Prompt tokens loaded from it.", labels=tier)
        seconds = CounterMetricFamily("baton_tier_load_seconds", "The time that loads took.", labels=tier)
        dropped = CounterMetricFamily("baton_tier_dropped_writes", "Writes left out.", labels=tier)
        faults = CounterMetricFamily("baton_tier_faults", "Faults, taken for misses.", labels=[*tier, "kind"])
        for store in self._stores:
            name, counters = [store.name], store.counters
            used.add_metric(name, store.used)
            limit.add_metric(name, store.limit)
            asked.add_metric(name, counters.asked_tokens)
            hits.add_metric(name, counters.loaded_tokens)
            seconds.add_metric(name, counters.load_seconds)
            dropped.add_metric(name, counters.dropped_writes)
            for kind, count in counters.faults.items():
                faults.add_metric([*name, kind], count)
        if self._stores:
            yield from (used, limit, asked, hits, seconds, dropped, faults)

    def _keep_surveying(self) -> None:
        least, most = _SURVEY_SECONDS
        pause = least / 10
        while not self._stopped.wait(pause):
            began = time.thread_time()
            for store in self._stores:
                store.survey()
            pause = min(most, max(least, (time.thread_time() - began) / _SURVEY_SHARE))


def _status(store: TierStore) -> TierStatus:
    counters = store.counters
    return TierStatus(
        store.name,
        store.used,
        store.limit,
        counters.asked_tokens,
        counters.loaded_tokens,
        counters.load_seconds,
        counters.faults.total(),
    )
