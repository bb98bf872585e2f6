"""A cluster of real Ray nodes, from a start while the hub is down to its replacement."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from orchestrator.cluster.replace import drain
from tests.kubernetes.chart import Release
from tests.kubernetes.nodes import SUBNET, head_alone
from tests.support import oracle
from tests.support.completions import prompt_of, streaming
from tests.support.hub import NAME, running_hub
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]

HUB = f"{SUBNET}.1", 8900
TOKENS = 1500


def test_it_starts_on_one_revision_is_ready_when_serve_says_so_and_drains(tmp_path):
    model = write_tiny_llama(tmp_path / "model")
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    values = {
        "settings": {"model": NAME, "served_model_name": "7", "cache_tokens": 8192, "threads": 1},
        "gpusPerWorker": 0,
        "prefill": {"replicas": 0},
        "router": {"replicas": 1},
        "env": {"HF_ENDPOINT": "http://{}:{}".format(*HUB), "HF_HUB_DISABLE_TELEMETRY": "1"},
    }
    release = Release(values)
    with head_alone(release) as cluster, running_hub(*HUB) as hub:
        hub.push(files)
        # Serve alone gives up after three failed starts. Each of these fails one at once.
        hub.failures += [403] * 3
        cluster.deploy()
        router = cluster.add("router")
        key = {"Authorization": f"Bearer {release.secret('api_keys')}"}
        with httpx.Client(
            base_url=f"http://{router.address}:8000", headers=key, timeout=600, trust_env=False
        ) as http:
            cluster.wait(lambda: cluster.application() and health(http) == 503, "the router to listen")
            assert not hub.failures

            hub.push(files | {"model.safetensors": b"not the weights that the router's commit has"})
            decode = cluster.add("decode")
            cluster.wait(decode.ready, "the decode pod")
            assert not cluster.replicas("router") or router.ready()
            cluster.wait(lambda: cluster.application()["status"] == "RUNNING", cluster.application)
            assert router.ready()

            (head,) = cluster.of("head")
            stored = {"spec": release.cluster, "status": {"head": {"podIP": head.address}}}
            prompt = prompt_of(200, 1)
            with (
                streaming(SimpleNamespace(http=http, model="7"), prompt, TOKENS) as stream,
                ThreadPoolExecutor() as threads,
            ):
                tokens = list(itertools.islice(stream, 5))
                drained = threads.submit(drain, stored, release.secret("auth_token"))
                tokens += stream
                drained.result()
            assert health(http) is None
        assert len(tokens) == TOKENS
        assert tokens == oracle.distributions(model, prompt, tokens).argmax(-1).tolist()

        # As when the RayCluster is deleted. No pod may hold its GPUs for the length of a drain.
        for pod in cluster.pods:
            pod.delete()
        wait_for(lambda: not head.running, "the head to end", 30)
        wait_for(lambda: not decode.running, "the worker's pod to end", 120)


def health(http):
    try:
        return http.get("/health").status_code
    except httpx.TransportError:
        return None
