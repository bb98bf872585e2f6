"""The chart, as real Helm renders it."""

import base64
import json
import subprocess

import pytest
import yaml

from tests.support.paths import ROOT

CHART = ROOT / "helm" / "baton"
VALUES_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
NODES = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]}
POD_SETTINGS = {
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": NODES}},
    "topologySpreadConstraints": [SPREAD],
    "podAnnotations": {"team": "007"},
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
    "serviceAccountName": "models",
}
EVERYTHING = {
    "image": {"pullSecrets": ["pull"]},
    "decode": {"replicas": 3, "nodeSelector": {"pool": "gpu"}, "tolerations": [{"operator": "Exists"}]},
    "rdma": {"resource": "rdma/ib", "networks": "fabric"},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
    "envSecret": "hub",
    "auth": {"tlsSecret": "workers-tls"},
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "ingress": {"host": "llm.example", "className": "nginx", "tlsSecret": "tls", "annotations": {"a": "1"}},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "agents"}}}]},
    "redis": {"address": "redis:6379", "passwordSecret": "redis"},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "1"}},
}
"""Values that turn every option on."""


class Refused(Exception):
    pass


def tool(name):
    path = ROOT / ".tools" / "kubernetes" / "bin" / name
    if not path.exists():
        pytest.skip(f"needs {name}: run tests/kubernetes/install.sh")
    return str(path)


def run(name, *arguments, stdin=None):
    result = subprocess.run([tool(name), *map(str, arguments)], input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stderr)
    return result.stdout


def helm(*arguments, file="values.yaml", values=None):
    """`values` is a mapping or YAML text, and overrides `file`."""
    text = values if isinstance(values, str) else json.dumps(values or {})
    return run("helm", *arguments, "--values", CHART / file, "--values", "-", stdin=text)


class Release:
    def __init__(self, values=None, *, file="values.yaml", name="baton", chart=CHART):
        text = helm("template", name, chart, "--namespace", "default", file=file, values=values)
        self.objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
        self.spec = self.one("RayService")["spec"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        (self.application,) = self.serve_config["applications"]
        self.args = self.application["args"]
        self.live = self.application["deployments"][0].get("user_config", {})
        self.settings = self.args | self.live
        self.cluster = self.spec["rayClusterConfig"]
        workers = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.groups = {"head": self.cluster["headGroupSpec"], **workers}

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found

    def pod(self, group):
        return self.groups[group]["template"]["spec"]

    def container(self, group):
        return self.pod(group)["containers"][0]

    def secret(self, key):
        return base64.b64decode(self.one("Secret")["data"][key]).decode()

    def environment(self, group):
        """The variables that a kubelet would give the container."""
        return {
            entry["name"]: entry.get("value", "").replace("$$", "$")
            if "valueFrom" not in entry
            else self.secret(entry["valueFrom"]["secretKeyRef"]["key"])
            for entry in self.container(group)["env"]
        }
