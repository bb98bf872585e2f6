"""`baton bench`'s load, on one server or on vLLM's prefill/decode pair."""

import time
from collections.abc import Callable
from dataclasses import replace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.tools.bench.figures import Limits, figures
from orchestrator.tools.bench.workload import Workload, drive
from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.streaming import Client, Target, connect

LIMITS = Limits(first_token=5, per_token=0.2)
Sessions = list[list[Answer]]


class Pair(Client):
    """A decode server's client, which first has the prefill server compute the prompt."""

    prefill_url: str

    async def ask(self, route: str, body: Json, headers: dict[str, str] | None = None) -> Answer:
        began = time.perf_counter()
        handoff = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}, "stream_options": None}
        async with self.http.post(f"{self.prefill_url}/v1/{route}", json=body | handoff) as reply:
            prefilled = await reply.json()
        # Without blocks to read, the decode server would compute the prompt by itself.
        if not (pages := prefilled.get("kv_transfer_params") or {}).get("remote_block_ids"):
            raise RuntimeError(f"the prefill server offers no blocks: {prefilled}")
        return replace(await super().ask(route, body | {"kv_transfer_params": pages}, headers), began=began)


def count_handoffs(url: str) -> float:
    """Those that a Baton has committed so far."""
    page = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).raise_for_status().text
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == "baton_handoffs_total" and sample.labels["outcome"] == "committed"
    )


async def measure(
    urls: list[str], workload: Workload, on_start: Callable[[], None] = lambda: None
) -> Sessions:
    """`urls` is one server, or a prefill and a decode server. `on_start` follows the client's greetings."""

    def stage(name: str, steps: int) -> Callable[[], None]:
        on_start()
        return lambda: None

    async with connect(target := Target(urls[-1], timeout=600)) as client:
        if len(urls) == 2:
            paired = Pair(client.http, target)
            paired.base, paired.model, paired.prefill_url = client.base, client.model, urls[0]
            client = paired
        sessions = await drive(client, workload, stage)
    found = figures(sessions, LIMITS)
    if found["failed"] or found["output_tokens"] != workload.sessions * workload.output_tokens:
        raise RuntimeError(f"the run did not do the work asked of it: {found}")
    return sessions
