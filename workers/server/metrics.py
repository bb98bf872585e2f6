"""A worker's metrics, as the text that a router appends to its own."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from transfer.handoff.metrics import labelled
from workers.api.engine import Engine


class WorkerMetrics(Collector):
    """The engine's figures and those in `registry`, each sample labelled with the worker."""

    def __init__(self, engine: Engine, registry: CollectorRegistry, worker: str, role: str) -> None:
        self._engine = engine
        self._registry = registry
        self._labels = {"worker": worker, "role": role}

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        return labelled((*self._engine_families(), *self._registry.collect()), self._labels)

    def _engine_families(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield CounterMetricFamily("baton_prompt_tokens", "Prompt tokens computed.", stats.prompt_tokens)
        yield CounterMetricFamily("baton_generated_tokens", "Tokens sampled.", stats.generated_tokens)
        drafted = CounterMetricFamily("baton_drafted_tokens", "Drafted tokens verified.", labels=["outcome"])
        drafted.add_metric(["accepted"], stats.accepted_drafts)
        drafted.add_metric(["rejected"], stats.rejected_drafts)
        yield drafted
        yield CounterMetricFamily("baton_preemptions", "Sequences that lost their pages.", stats.preemptions)
        yield CounterMetricFamily(
            "baton_damaged_pages", "Cached pages that no longer matched their digests.", stats.damaged_pages
        )
        yield GaugeMetricFamily("baton_sequences_running", "Sequences that hold pages.", stats.running)
        yield GaugeMetricFamily("baton_sequences_waiting", "Sequences that wait for pages.", stats.waiting)
        pages = GaugeMetricFamily("baton_pages", "Pages of all planes, by state.", labels=["state"])
        for state, count in asdict(stats.pages).items():
            pages.add_metric([state], count)
        yield pages
