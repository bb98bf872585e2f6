"""The rendered Serve config on real Ray nodes, from its deployment to the loss of nodes."""

import itertools
from types import SimpleNamespace

import httpx
import pytest

from tests.kubernetes.chart import Release
from tests.kubernetes.nodes import Pod, head_alone
from tests.support import oracle
from tests.support.completions import complete, prompt_of, streaming
from tests.support.tiny_llama import write_tiny_llama

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]

STREAM_TOKENS = 1000


def test_the_chart_serves_across_nodes_and_outlives_them(tmp_path):
    model = write_tiny_llama(tmp_path / "model")
    # The GPUs are declared to Ray and never used.
    settings = {"model": str(model), "served_model_name": "7", "device": "cpu", "cache_tokens": 8192}
    release = Release({"settings": settings | {"threads": 1}, "router": {"replicas": 1}, "drainSeconds": 5})
    with head_alone(release) as cluster:
        start(cluster)
        with httpx.Client(
            base_url=f"http://{cluster.of('router')[0].address}:8000",
            headers={"Authorization": f"Bearer {release.secret('api_keys')}"},
            timeout=600,
            trust_env=False,
        ) as http:
            baton = SimpleNamespace(http=http, model="7")
            steps = (needs_keys, hands_off, scales, loses_a_decode_node, loses_the_prefill_node, drains_a_pod)
            for step in steps:
                print(step.__name__)
                step(cluster, baton, model)


def start(cluster):
    """As under KubeRay, the application is built while only the head exists."""
    cluster.deploy()
    cluster.wait(lambda: cluster.application()["deployments"], "the application to be built")
    for group in cluster.release.cluster["workerGroupSpecs"]:
        for _ in range(group["replicas"]):
            cluster.add(group["groupName"])
    cluster.wait(lambda: cluster.application()["status"] == "RUNNING", cluster.application)
    cluster.wait(lambda: all(pod.ready() for pod in cluster.pods), "the readiness probes")
    assert_placed(cluster)


def needs_keys(cluster, baton, model):
    none = {"Authorization": ""}
    assert cluster.dashboard.get("/api/serve/applications/", headers=none).status_code == 401
    assert baton.http.get("/v1/models", headers=none).status_code == 401
    assert baton.http.get("/status").status_code in (401, 403)


def hands_off(cluster, baton, model):
    assert_answers(baton, model, seed=1)
    cluster.wait(lambda: 'outcome="committed"' in baton.http.get("/metrics").text, "a committed handoff")
    assert 'transport="grpc"' in baton.http.get("/metrics").text


def scales(cluster, baton, model):
    before = {replica["replica_id"] for replica in cluster.replicas("decode")}
    path = "/api/v1/applications/baton/deployments/decode/scale"
    cluster.dashboard.post(path, json={"target_num_replicas": 2}).raise_for_status()
    # KubeRay sends the config again whenever it restarts.
    cluster.deploy()
    add_decode_pod(cluster, baton)
    assert before < {replica["replica_id"] for replica in cluster.replicas("decode")}


def loses_a_decode_node(cluster, baton, model):
    assert_stream_outlives(cluster, baton, model, Pod.lose, seed=2)


def drains_a_pod(cluster, baton, model):
    add_decode_pod(cluster, baton)
    pod = assert_stream_outlives(cluster, baton, model, Pod.delete, seed=3)
    cluster.wait(lambda: not pod.running, "the deleted pod to end by itself")
    assert "finished draining" in pod.output()


def loses_the_prefill_node(cluster, baton, model):
    cluster.of("prefill")[0].lose()
    assert_answers(baton, model, seed=4)


def add_decode_pod(cluster, baton):
    """What Ray's autoscaler does for a replica that waits."""
    cluster.add("decode")
    addresses = {pod.address for pod in cluster.of("decode")}
    cluster.wait(lambda: {each["node_ip"] for each in cluster.replicas("decode")} == addresses, addresses)
    cluster.wait(lambda: len(decoders(cluster, baton)) == 2, "the router to know both")


def decoders(cluster, baton):
    admin = {"Authorization": f"Bearer {cluster.release.secret('admin_key')}"}
    rows = baton.http.get("/status", headers=admin).raise_for_status().json()["workers"]
    return [row for row in rows if row["role"] == "decode"]


def assert_placed(cluster):
    for role in ("router", "prefill", "decode"):
        nodes = sorted(replica["node_ip"] for replica in cluster.replicas(role))
        assert nodes == sorted(pod.address for pod in cluster.of(role))


def assert_answers(baton, model, seed):
    answer = complete(baton, prompt_of(200, seed), 16)
    oracle.assert_greedy(model, answer.prompt, answer.tokens, answer.logprobs)


def assert_stream_outlives(cluster, baton, model, end, seed):
    """Calls `end` on the pod that decodes a stream, in the middle of it, and returns that pod."""
    prompt = prompt_of(200, seed)
    with streaming(baton, prompt, STREAM_TOKENS) as stream:
        tokens = list(itertools.islice(stream, 5))
        (busy,) = [row for row in decoders(cluster, baton) if row["running"]]
        (pod,) = [pod for pod in cluster.of("decode") if pod.logged(f"worker {busy['id']} listens")]
        end(pod)
        tokens += stream
    assert len(tokens) == STREAM_TOKENS
    assert tokens == oracle.distributions(model, prompt, tokens).argmax(-1).tolist()
    return pod
