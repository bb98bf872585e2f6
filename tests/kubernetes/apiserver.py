"""A real kube-apiserver and etcd on loopback."""

import contextlib
import json
import secrets
import subprocess

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.kubernetes.chart import helm, tool
from tests.support.cluster import free_port
from tests.support.waiting import wait_for


class ApiServer:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        port, token = free_port(), secrets.token_hex()
        url = f"https://127.0.0.1:{port}"
        self.port, self.certificate = port, folder / "apiserver.crt"
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "key").write_bytes(key)
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        self.kubeconfig = folder / "kubeconfig"
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        self.start(
            "etcd",
            f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        server = self.start(
            "kube-apiserver",
            f"--etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1 --cert-dir=.",
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens",
            "--service-account-key-file=key --service-account-signing-key-file=key",
            "--service-account-issuer=test --service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount --authorization-mode=RBAC",
        )
        headers = {"Authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False, timeout=120)
        self.http = stack.enter_context(client)

        def ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait_for(ready, "the API server", seconds=300, period=0.25)

    def start(self, name, *flags):
        with (self._folder / f"{name}.log").open("w") as log:
            command = [tool(name), *" ".join(flags).split()]
            process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, body, **params):
        reply = self.http.post(path, json=body, params={"fieldValidation": "Strict", **params})
        assert reply.is_success, reply.text
        return reply

    def define(self, definition):
        """Adds a resource type."""
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        name = self.create(path, definition).json()["metadata"]["name"]

        def established():
            conditions = self.get(f"{path}/{name}").get("status", {}).get("conditions") or ()
            return any((each["type"], each["status"]) == ("Established", "True") for each in conditions)

        wait_for(established, name, period=0.25)

    def define_from(self, path):
        self.define(yaml.load(path.read_text(), yaml.CSafeLoader))

    def helm(self, *arguments, **values):
        return helm("--kubeconfig", self.kubeconfig, *arguments, **values)
