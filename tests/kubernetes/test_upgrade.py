"""`helm upgrade` on a real API server, with the operator's writes replayed."""

import shutil
import subprocess

import pytest

from orchestrator.cluster import replace
from tests.kubernetes import kuberay
from tests.kubernetes.chart import CHART, EVERYTHING, POD_SETTINGS, Refused
from tests.support.paths import ROOT

NEW_IMAGE = {"image": {"tag": "next"}}
# All of these change on their way through Go's types.
AS_PEOPLE_WRITE = {
    "prefill": POD_SETTINGS | {"memoryGi": 1024},
    "router": {"tolerations": [{"key": "gpu", "operator": "Exists", "value": "", "effect": None}]},
    "env": {"NO_PROXY": ""},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models", "readOnly": False}},
    "podSecurityContext": {"supplementalGroups": []},
}
ONE_NODE = {"file": "values-v4-flash.yaml"}


def images(server, name):
    groups = server.get(f"{kuberay.ROOT}/rayservices/{name}")["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    return {group["template"]["spec"]["containers"][0]["image"] for group in groups}


@pytest.mark.parametrize(
    ("name", "file", "values"),
    [("written", "values.yaml", EVERYTHING | AS_PEOPLE_WRITE), ("node", "values-v4-flash.yaml", {})],
)
def test_it_upgrades_after_the_operators_write(server, name, file, values):
    server.helm("install", name, CHART, file=file, values=values)
    kuberay.add_finalizer(server, name)
    server.helm(
        "upgrade", name, CHART, file=file, values=values | NEW_IMAGE | {"service": {"type": "NodePort"}}
    )
    assert images(server, name) == {"baton:next"}


@pytest.mark.full
def test_an_install_of_the_last_release_is_forced_once(server, tmp_path):
    archive = subprocess.run(["git", "archive", "bd267e2", "helm"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the commit bd267e2 in git history: clone without --depth")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    old = tmp_path / "helm" / "baton"
    saved = {"file": old / "values.yaml"}
    server.helm("install", "released", old, **saved)
    kuberay.add_finalizer(server, "released")
    with pytest.raises(Refused, match=r"conflict.*kuberay-operator"):
        server.helm("upgrade", "released", CHART, **saved)
    server.helm("upgrade", "released", CHART, "--force-conflicts", "--reuse-values", **saved)
    server.helm("upgrade", "released", CHART, **saved, values=NEW_IMAGE)
    assert images(server, "released") == {"baton:next"}


@pytest.fixture
def run_job(server, tmp_path, monkeypatch):
    """Runs a release's Job here, with the rights of its service account."""

    def run(name):
        path = f"/apis/batch/v1/namespaces/default/jobs?labelSelector=app.kubernetes.io/instance={name}"
        (job,) = [each for each in server.get(path)["items"] if "deletionTimestamp" not in each["metadata"]]
        pod = job["spec"]["template"]["spec"]
        account = f"/api/v1/namespaces/default/serviceaccounts/{pod['serviceAccountName']}"
        (tmp_path / "token").write_text(server.create(f"{account}/token", {}).json()["status"]["token"])
        shutil.copy(server.certificate, tmp_path / "ca.crt")
        _, _, module, *arguments = pod["containers"][0]["command"]
        assert module == replace.__name__
        replace.main(*arguments)

    monkeypatch.setattr(replace, "ACCOUNT", tmp_path)
    monkeypatch.setattr(replace, "OPERATOR_SECONDS", 0)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "none")
    return run


def clusters(server):
    return {each["metadata"]["name"] for each in server.get(f"{kuberay.ROOT}/rayclusters")["items"]}


def test_replace_deletes_the_old_cluster_once_there_is_a_new_one(server, run_job):
    server.helm("install", "neighbour", CHART)
    kuberay.make_cluster(server, "neighbour", "neighbours", "active")
    server.helm("install", "eight", CHART, **ONE_NODE)
    kuberay.make_cluster(server, "eight", "first", "active")
    run_job("eight")
    assert {"first", "neighbours"} <= (before := clusters(server))

    server.helm("upgrade", "eight", CHART, **ONE_NODE, values=NEW_IMAGE)
    with pytest.raises(SystemExit, match="KubeRay has made no new cluster"):
        run_job("eight")
    assert clusters(server) == before
    kuberay.make_cluster(server, "eight", "second", "pending")

    # Even a rollback to the active cluster's own spec makes KubeRay start another.
    server.helm("upgrade", "eight", CHART, **ONE_NODE)
    kuberay.make_cluster(server, "eight", "third", "pending")
    run_job("eight")
    assert clusters(server) == before - {"first"} | {"third"}
