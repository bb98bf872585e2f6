"""The chart's Job for an upgrade without spare GPUs: drains and deletes the cluster that holds them.

    python -m orchestrator.cluster.replace NAMESPACE RAYSERVICE CHECKSUM

It imports nothing of Ray's, and may run again at any point.
"""

import json
import os
import ssl
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
OPERATOR_SECONDS = 300
"""For KubeRay to make the new cluster."""
MARGIN_SECONDS = 15
"""What the old replicas may take to end, beyond their drain."""
CALL_SECONDS = 30
_POLL_SECONDS = 1
_APPLICATIONS = "/api/serve/applications/"

Resource = dict[str, Any]


class JsonApi:
    def __init__(self, url: str, token: str, tls: ssl.SSLContext | None = None) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Raises `OSError`."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, self._headers, method=method)
        with self._opener.open(request, timeout=CALL_SECONDS) as reply:
            return json.loads(reply.read() or "null")


def replace(kubernetes: JsonApi, namespace: str, name: str, checksum: str, ray_token: str) -> None:
    """Raises `TimeoutError`, with nothing stopped, unless KubeRay makes a cluster with that checksum."""
    root = f"/apis/ray.io/v1/namespaces/{namespace}"
    selector = f"ray.io/originated-from-cr-name={name},ray.io/originated-from-crd=RayService"
    old: list[Resource] = []

    def new_cluster_exists() -> bool:
        # Listed first, so that none is newer than the one that the status names.
        clusters = kubernetes.call("GET", f"{root}/rayclusters?labelSelector={selector}")["items"]
        try:
            wanted = _newest_cluster(kubernetes.call("GET", f"{root}/rayservices/{name}"))
        except HTTPError as error:
            if error.code == 404:  # Helm makes the Job first.
                return False
            raise
        old[:] = [each for each in clusters if each["metadata"]["name"] != wanted]
        return any(_checksum(each) == checksum for each in clusters if each not in old)

    if not _wait(new_cluster_exists, OPERATOR_SECONDS):
        raise TimeoutError(f"KubeRay has made no new cluster; see `kubectl describe rayservice {name}`")
    for cluster in old:
        cluster_name = cluster["metadata"]["name"]
        print(f"Draining {cluster_name}", flush=True)
        try:
            drain(cluster, ray_token)
        except OSError as error:  # A broken cluster must not block the upgrade that repairs it.
            print(f"Cannot drain {cluster_name}: {error}", flush=True)
        kubernetes.call("DELETE", f"{root}/rayclusters/{cluster_name}")
        print(f"Deleted {cluster_name}", flush=True)


def drain(cluster: Resource, ray_token: str) -> None:
    """Deletes the Serve application, whose replicas then finish their requests. Raises `OSError`.

    Deleting the pods would not do: the head, which tells the replicas to drain, would go with them.
    """
    if not (host := cluster.get("status", {}).get("head", {}).get("podIP")):
        raise ConnectionError("it has no head")
    ports = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["ports"]
    port = next(each["containerPort"] for each in ports if each["name"] == "dashboard")
    dashboard = JsonApi(_url("http", host, port), ray_token)
    limits = [
        deployment["deployment_config"]["graceful_shutdown_timeout_s"]
        for application in dashboard.call("GET", _APPLICATIONS)["applications"].values()
        for deployment in application["deployments"].values()
    ]
    dashboard.call("PUT", _APPLICATIONS, {"proxy_location": "Disabled", "applications": []})

    def ended() -> bool:
        try:
            return not dashboard.call("GET", _APPLICATIONS)["applications"]
        except OSError:  # Streams go on without the dashboard.
            return False

    if not _wait(ended, seconds := max(limits, default=0) + MARGIN_SECONDS):
        raise TimeoutError(f"its replicas have not ended in {seconds:g} s")


def _newest_cluster(service: Resource) -> str | None:
    statuses = (service.get("status", {}).get(f"{kind}ServiceStatus", {}) for kind in ("pending", "active"))
    return next(filter(None, (status.get("rayClusterName") for status in statuses)), None)


def _checksum(cluster: Resource) -> str | None:
    metadata = cluster["spec"]["headGroupSpec"]["template"].get("metadata", {})
    checksum: str | None = metadata.get("annotations", {}).get("checksum/cluster")
    return checksum


def _url(scheme: str, host: str, port: int | str) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def main(namespace: str, name: str, checksum: str) -> None:
    url = _url("https", os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"])
    tls = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    kubernetes = JsonApi(url, (ACCOUNT / "token").read_text(), tls)
    try:
        replace(kubernetes, namespace, name, checksum, os.environ["RAY_AUTH_TOKEN"].strip())
    except OSError as error:
        sys.exit(f"baton: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
