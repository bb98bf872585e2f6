"""Real Helm against a real API server that holds KubeRay's schema. No operator or kubelet runs."""

import shutil

import pytest

from tests.kubernetes.chart import CHART, EVERYTHING, VALUES_FILES, Refused, Release
from tests.support.waiting import wait_for

RAY_SERVICES = "/apis/ray.io/v1/namespaces/default/rayservices"
PODS = "/api/v1/namespaces/default/pods"


def pods_of(cluster):
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        template = group["template"]
        yield {**template, "metadata": template["metadata"] | {"name": group.get("groupName", "head")}}


@pytest.mark.parametrize("file", [*VALUES_FILES, "everything"])
def test_each_values_file_installs(server, file):
    name = file.removesuffix(".yaml")
    values = {"values": EVERYTHING} if file == "everything" else {"file": file}
    server.helm("install", name, CHART, **values)
    stored = server.get(f"{RAY_SERVICES}/{name}")["spec"]
    assert stored["serveConfigV2"] == Release(name=name, **values).spec["serveConfigV2"]
    # A schema sees only shapes. What KubeRay would make of them must pass Kubernetes' own rules too.
    for pod in pods_of(stored["rayClusterConfig"]):
        server.create(PODS, pod, dryRun="All")
    server.create("/api/v1/namespaces/default/services", stored["serveService"], dryRun="All")


def test_pods_without_rdma_meet_the_restricted_standard(server):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    server.create("/api/v1/namespaces", {"metadata": {"name": "strict", "labels": labels}})
    for pod in pods_of(Release().cluster):
        server.create("/api/v1/namespaces/strict/pods", pod, dryRun="All")
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert server.http.post("/api/v1/namespaces/strict/pods", json=pod).status_code == 403


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"decode": {"replica": 2}}, "'replica' not allowed"),
        ({"decode": {"tolerations": [{"keey": "gpu"}]}}, "keey"),
        ({"modelCache": {"persistentVolumeClaim": {"claim": "models"}}}, "persistentVolumeClaim.claim"),
    ],
)
def test_a_broken_values_file_is_rejected(server, values, cause):
    with pytest.raises(Refused, match=cause):
        server.helm("upgrade", "--install", "broken", CHART, values=values)
    assert server.http.get(f"{RAY_SERVICES}/broken").status_code == 404


@pytest.mark.full
def test_a_broken_template_is_rejected(server, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    template = chart / "templates" / "_cluster.tpl"
    template.write_text(template.read_text().replace("maxReplicas:", "maxReplica:"))
    with pytest.raises(Refused, match="maxReplica"):
        server.helm("install", "mistyped", chart)


def test_keys_survive_an_upgrade(server):
    path = "/api/v1/namespaces/default/secrets/kept-keys"
    server.helm("install", "kept", CHART)
    keys = server.get(path)["data"]
    assert len(set(keys.values())) == 4
    server.helm("upgrade", "kept", CHART, values={"drainSeconds": 7})
    assert server.get(f"{RAY_SERVICES}/kept")["spec"]["rayClusterDeletionDelaySeconds"] == 7
    assert server.get(path)["data"] == keys


@pytest.mark.full
def test_the_service_sends_requests_to_routers_only(server):
    """KubeRay's selector takes in every worker group. Kubernetes' own controller then finds the ports."""
    server.start(
        "kube-controller-manager",
        f"--kubeconfig={server.kubeconfig} --controllers=endpointslice --leader-elect=false --secure-port=0",
    )
    release, selector, addresses = Release(), {"ray.io/serve": "true"}, {}
    node = {"metadata": {"name": "node"}}
    server.create("/api/v1/nodes", node)
    for number, pod in enumerate(list(pods_of(release.cluster))[1:], 1):
        name = pod["metadata"]["name"]
        addresses[name] = f"10.1.0.{number}"
        pod["metadata"]["labels"] |= selector
        pod["spec"]["nodeName"] = "node"
        stored = server.create(PODS, pod).json()
        stored["status"] |= {"podIP": addresses[name], "conditions": [{"type": "Ready", "status": "True"}]}
        server.http.put(f"{PODS}/{name}/status", json=stored).raise_for_status()
    service = release.spec["serveService"]
    service["spec"]["selector"] = selector
    server.create("/api/v1/namespaces/default/services", service)

    def ports():
        slices = server.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices")["items"]
        found = {
            endpoint["addresses"][0]: [port["port"] for port in each["ports"] or ()]
            for each in slices
            for endpoint in each["endpoints"] or ()
        }
        return found if len(found) == len(addresses) else None

    expected = {address: [8000] if name == "router" else [] for name, address in addresses.items()}
    assert wait_for(ports, "endpoints", seconds=300, period=0.25) == expected
