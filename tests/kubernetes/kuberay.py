"""The writes of KubeRay 1.7's operator, replayed on a real API server."""

ROOT = "/apis/ray.io/v1/namespaces/default"
MANAGER = {"fieldManager": "kuberay-operator"}


def add_finalizer(server, name):
    """The operator reads the whole RayService into Go's types, and writes all of it back."""
    service = server.get(f"{ROOT}/rayservices/{name}")
    service["metadata"]["finalizers"] = ["ray.io/rayservice-finalizer"]
    service["spec"]["serveService"]["status"] = {"loadBalancer": {}}
    cluster = service["spec"]["rayClusterConfig"]
    for group in cluster["workerGroupSpecs"]:
        group.setdefault("scaleStrategy", {})
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        # The API server reads a pod's template into the same types.
        body = {"metadata": {"name": "typed"}, "template": group["template"]}
        typed = server.create("/api/v1/namespaces/default/podtemplates", body, dryRun="All").json()
        group["template"] = _without_defaults(typed["template"], group["template"])
    server.http.put(f"{ROOT}/rayservices/{name}", json=service, params=MANAGER).raise_for_status()


def _without_defaults(typed, sent):
    if isinstance(typed, dict):
        return {key: _without_defaults(typed[key], sent[key]) for key in typed if key in sent}
    if isinstance(typed, list):
        return [_without_defaults(*pair) for pair in zip(typed, sent, strict=True)]
    return typed


def make_cluster(server, name, cluster, state, *, dashboard_port=None):
    """Makes the RayService's `active` or `pending` cluster. Its head, if it has one, is on loopback."""
    spec = server.get(f"{ROOT}/rayservices/{name}")["spec"]["rayClusterConfig"]
    if dashboard_port:
        spec["headGroupSpec"]["template"]["spec"]["containers"][0]["ports"][1]["containerPort"] = (
            dashboard_port
        )
    labels = {"ray.io/originated-from-cr-name": name, "ray.io/originated-from-crd": "RayService"}
    metadata = {"name": cluster, "labels": labels}
    _set_status(server, f"rayservices/{name}", {f"{state}ServiceStatus": {"rayClusterName": cluster}})
    body = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": spec}
    server.create(f"{ROOT}/rayclusters", body)
    if dashboard_port:
        _set_status(server, f"rayclusters/{cluster}", {"head": {"podIP": "127.0.0.1"}})


def _set_status(server, path, status):
    headers = {"Content-Type": "application/merge-patch+json"}
    reply = server.http.patch(
        f"{ROOT}/{path}/status", json={"status": status}, headers=headers, params=MANAGER
    )
    reply.raise_for_status()
