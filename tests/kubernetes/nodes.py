"""Runs a release's pods as real Ray nodes, each with a network and processes of its own.

This stands in for KubeRay and the kubelet: the commands and variables come from the rendered RayService.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from orchestrator.cluster.environment import LOOPBACK
from orchestrator.cluster.folders import make_scratch
from tests.support.network import CLONE_NEWNET
from tests.support.paths import ROOT
from tests.support.waiting import wait_for

SUBNET = "10.77.0"
START_SECONDS = 900
RAY = Path(__file__).with_name("ray_start.py")
# Every node shares the same few cores, so Ray must wait longer and poll less.
LONG_TIMEOUTS = {
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "OMP_NUM_THREADS": "1",
}
BOOT = """
set -e
echo; read -r _
ip link set lo up; ip address add "$ADDRESS/24" dev eth0; ip link set eth0 up
mount --bind "$HOME" "$RAY_TMPDIR"
echo "nameserver 127.0.0.1" >resolv.conf; mount --bind resolv.conf /etc/resolv.conf
exec >"$HOME/log" 2>&1
ray() { exec "$PYTHON" -P "$RAY" "$@"; }
"""


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextlib.contextmanager
def bridged():
    """Moves this thread, and what it starts, to a new network with a bridge and no route out."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare"))):
        pytest.skip("needs root, iproute2 and unshare, to make network namespaces")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("may not make network namespaces")
        try:
            ip("link", "set", "lo", "up")
            ip("link", "add", "hub", "type", "bridge")
            ip("address", "add", f"{SUBNET}.1/24", "dev", "hub")
            ip("link", "set", "hub", "up")
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0


class Pod:
    def __init__(self, release, group, number, scratch, head):
        self.group, self.address = group, f"{SUBNET}.{number}"
        self.ended_on_purpose = False
        self._link = f"pod{number}"
        self.home = scratch / str(number)
        self.home.mkdir()
        (self.home / "log").touch()
        # Without this file, Ray's dashboard asks cloud metadata services where it runs.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._container = release.container(group)
        flags = release.groups[group]["rayStartParams"] | {"node-ip-address": self.address}
        role = "--head --dashboard-host=0.0.0.0 --no-monitor" if group == "head" else f"--address={head}:6379"
        command = f"ray start --block {role} " + " ".join(f"--{name}={flags[name]}" for name in flags)
        environment = release.environment(group) | LOOPBACK | LONG_TIMEOUTS
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": release.secret("auth_token")}
        environment |= {"HOME": str(self.home), "HF_HOME": str(self.home)}
        environment["HF_HUB_OFFLINE"] = "0" if "HF_ENDPOINT" in environment else "1"
        environment |= {
            "RAY_TMPDIR": str(scratch / "tmp"),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
        }
        self._process = subprocess.Popen(
            ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", "-c", BOOT + command],
            env=environment | {"ADDRESS": self.address, "PYTHON": sys.executable, "RAY": str(RAY)},
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with self._process.stdin, self._process.stdout:
            self._process.stdout.readline()
            (self._init,) = psutil.Process(self._process.pid).children()
            ip("link", "add", self._link, "type", "veth", "peer", "eth0", "netns", self._process.pid)
            ip("link", "set", self._link, "master", "hub", "up")
            self._process.stdin.write(b"\n")

    @property
    def running(self):
        return self._process.poll() is None

    def output(self):
        return (self.home / "log").read_text()

    def ready(self):
        """The pod's readiness probe. The head's is KubeRay's own."""
        default = {"httpGet": {"path": "/api/healthz", "port": 52365}}
        probe = self._container.get("readinessProbe", default)["httpGet"]
        names = {port["name"]: port["containerPort"] for port in self._container.get("ports", ())}
        url = f"http://{self.address}:{names.get(probe['port'], probe['port'])}{probe['path']}"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, timeout=30, trust_env=False, verify=False).is_success
        return False

    def logged(self, text):
        return any(text in path.read_text() for path in self.home.glob("ray/session_2*/logs/worker-*.err"))

    def lose(self):
        """A node that loses power closes no connection."""
        ip("link", "delete", self._link)
        self.kill()

    def delete(self):
        """What a kubelet does first."""
        self.ended_on_purpose = True
        self._init.send_signal(signal.SIGTERM)

    def kill(self):
        """The end of a PID namespace's first process is the end of all of them."""
        self.ended_on_purpose = True
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._process.wait()


class Cluster:
    def __init__(self, release, scratch):
        self.release, self._scratch = release, scratch
        self.pods = []
        self.dashboard = httpx.Client(
            headers={"Authorization": f"Bearer {release.secret('auth_token')}"},
            timeout=300,
            trust_env=False,
        )

    def add(self, group):
        number, head = len(self.pods) + 2, self.dashboard.base_url.host
        self.pods.append(Pod(self.release, group, number, self._scratch, head))
        return self.pods[-1]

    def of(self, group):
        return [pod for pod in self.pods if pod.group == group and pod.running]

    def deploy(self):
        reply = self.dashboard.put("/api/serve/applications/", json=self.release.serve_config)
        assert reply.is_success, reply.text

    def application(self):
        found = self.dashboard.get("/api/serve/applications/").raise_for_status().json()["applications"]
        assert found["baton"]["status"] != "DEPLOY_FAILED", found["baton"]
        return found["baton"]

    def replicas(self, deployment):
        """The deployment's running replicas."""
        found = self.application()["deployments"].get(deployment, {"replicas": []})["replicas"]
        return [replica for replica in found if replica["state"] == "RUNNING"]

    def wait(self, predicate, what):
        def holds():
            for pod in self.pods:
                assert pod.running or pod.ended_on_purpose, pod.output()
            return predicate()

        return wait_for(holds, what, START_SECONDS, period=3)


@contextlib.contextmanager
def head_alone(release):
    """A `Cluster` with a ready head. Its logs are kept only after a failure."""
    with bridged():
        scratch = make_scratch()
        (scratch / "tmp").mkdir()
        cluster = Cluster(release, scratch)
        print(f"The pods' logs are in {scratch}")
        try:
            head = cluster.add("head")
            cluster.dashboard.base_url = f"http://{head.address}:8265"
            cluster.wait(head.ready, "the head")
            yield cluster
        finally:
            cluster.dashboard.close()
            for pod in cluster.pods:
                pod.kill()
        shutil.rmtree(scratch)
