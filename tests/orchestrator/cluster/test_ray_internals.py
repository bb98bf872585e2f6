"""Fails when Ray changes what Baton relies on beyond its public interface."""

import ast
import inspect
import json
import subprocess
import sys

from ray import serve

from orchestrator.cluster import ray_internals
from tests.support.cluster import ray_environment, shared_ray
from tests.support.paths import ROOT

DRIVER = """
import json, sys, psutil, ray
from ray import serve
from orchestrator.cluster import ray_internals as internals
from orchestrator.cluster.connect import join_ray

@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.05)
class Replica:
    def __init__(self):
        internals.keep_replica_on_loopback()

    def __call__(self):
        hosts = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return {
            "hosts": hosts, "id": internals.replica_id(), "actor": internals.replica_actor_name(),
            "parent": psutil.Process().parent().cmdline()[0], "own headers": internals.locate_dashboard()[1],
        }

join_ray(sys.argv[1])
serve.start(proxy_location="Disabled")
seen = serve.run(Replica.bind(), name="internals", route_prefix=None).remote().result()
seen["actors"] = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
internals.begin_deleting("internals")
seen["path"] = ray.get(ray.remote(num_cpus=0)(lambda: sys.path).remote())
store = internals.KeyValueStore("test")
for key, value in (("a1", "x"), ("a1", "y"), ("a2", ""), ("b", "")):
    store.put(key, value, overwrite=False)
store.delete("a2")
seen["store"] = [store.keys("a"), store.get("a1"), store.get("a2"), internals.KeyValueStore("other").keys()]
seen["headers"] = internals.locate_dashboard()[1]
open("seen.json", "w").write(json.dumps(seen))
"""


def test_they_do_what_baton_needs_on_a_real_ray(tmp_path):
    (tmp_path / "script").mkdir()
    (tmp_path / "script" / "driver.py").write_text(DRIVER)
    environment = ray_environment() | {"RAY_AUTH_MODE": "token"}
    subprocess.run(
        [sys.executable, "script/driver.py", shared_ray()], cwd=tmp_path, env=environment, check=True
    )
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert len(seen["hosts"]) >= 2
    assert all(host.endswith("127.0.0.1") for host in seen["hosts"])
    assert seen["id"] in seen["actor"]
    assert seen["actor"] in seen["actors"]
    assert [entry for entry in seen["path"] if entry.startswith(str(tmp_path))] == []
    assert seen["parent"] == "baton fork server (ray)"
    assert seen["own headers"] == seen["headers"]  # Ray turns tokens on after the server has imported it.
    assert seen["store"] == [["a1"], "x", None, []]
    with open(environment["RAY_AUTH_TOKEN_PATH"]) as token:
        assert list(seen["headers"].values()) == [f"Bearer {token.read()}"]


def test_the_dashboard_announces_itself_where_baton_looks():
    head = (ROOT.joinpath(ray_internals.ray.__file__).parent / "dashboard" / "head.py").read_text()
    assert "ray_constants.DASHBOARD_ADDRESS" in head
    assert "ray_constants.KV_NAMESPACE_DASHBOARD" in head


def test_serve_can_delete_without_waiting():
    assert "_blocking" in inspect.signature(serve.delete).parameters


def private_uses(path):
    """In a file that imports Ray: underscored imports, keywords and attributes of anything but `self`."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    imports = [
        f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    if of_ray := [name for name in imports if name.partition(".")[0] == "ray"]:
        yield from (name for name in of_ray if "._" in name or ".experimental" in name)
        for node in nodes:
            if isinstance(node, ast.keyword) and (node.arg or "").startswith("_"):
                yield node.arg
            elif (
                isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            ):
                yield from {ast.unparse(node)} - {f"self.{node.attr}", "os._exit"}


def test_no_other_source_file_uses_them():
    files = [
        path
        for name in ("orchestrator", "workers", "transfer", "benchmarks")
        for path in (ROOT / name).rglob("*.py")
    ]
    assert [path.name for path in files if any(private_uses(path))] == ["ray_internals.py"]
