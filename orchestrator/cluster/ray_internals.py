"""All that Baton uses of Ray beyond its public interface. Check this file when Ray's version changes."""

import logging
import os
import time
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import ray_constants
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.node import Node
from ray.experimental import internal_kv
from ray.job_config import JobConfig
from ray.serve._private import replica as serve_replica
from ray.serve._private.common import ReplicaID

from orchestrator.cluster import launcher

_RAYLET_SECONDS = 10


class KeyValueStore:
    """One namespace of the store on Ray's head. Each call blocks."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace.encode()

    def get(self, key: str) -> str | None:
        value: bytes | None = internal_kv._internal_kv_get(key, namespace=self._namespace)
        return None if value is None else value.decode()

    def put(self, key: str, value: str, *, overwrite: bool = True) -> None:
        internal_kv._internal_kv_put(key, value, overwrite=overwrite, namespace=self._namespace)

    def delete(self, key: str) -> None:
        internal_kv._internal_kv_del(key, namespace=self._namespace)

    def keys(self, prefix: str = "") -> list[str]:
        return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=self._namespace)]


class JobWithoutDriverPaths(JobConfig):
    """Ray puts the driver's working and script folders first on every actor's import path.

    Others may be able to write there or, on another node or at a later time, to make a folder of that name.
    """

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


def init_on_loopback(folder: Path, *, forking: bool, **options: Any) -> str:
    """Start a Ray that keeps its files in `folder`, which it makes writable by all. Returns its address.

    With `forking`, the raylet runs `launcher` in place of Ray's setup_worker.py. That assumes the script's
    arguments, the keys of its `RuntimeEnvContext`, and that a worker need not be the raylet's child.
    """

    class BareHead(Node):
        """Ray would wait for its dashboard's process before all else, even with the dashboard off."""

        def start_head_processes(self) -> None:
            self._ray_params.no_monitor = True
            if forking:
                os.environ[launcher.RAYS_OWN] = str(self._ray_params.setup_worker_path)
                self._ray_params.setup_worker_path = launcher.__file__
            super().start_head_processes()

        def start_api_server(self, **_: Any) -> None:
            self._webui_url = ""

        def start_ray_processes(self) -> None:
            """Ray looks for its raylet only once a second. It also reports one that never comes."""
            super().start_ray_processes()
            deadline = time.monotonic() + _RAYLET_SECONDS
            while not self.get_gcs_client().get_all_node_info(timeout=_RAYLET_SECONDS):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.02)

    ray._private.node.Node = BareHead  # type: ignore[misc]
    try:
        context = ray.init(address="local", _node_ip_address="127.0.0.1", _temp_dir=str(folder), **options)
    finally:
        ray._private.node.Node = Node  # type: ignore[misc]
    return str(context.address_info["gcs_address"])  # type: ignore[attr-defined]


def start_head_dashboard() -> str:
    """Start what `init_on_loopback` left out: the dashboard, and the monitor whose reports it shows.

    Both end with the calling thread. Returns the dashboard's HOST:PORT, once it answers.
    """
    head: Any = ray._private.worker._global_node
    head.start_monitor()
    Node.start_api_server(head, include_dashboard=True, raise_on_failure=True)
    return str(head.webui_url)


def set_process_title(title: str) -> None:
    ray._raylet.setproctitle(title)  # type: ignore[attr-defined]


def locate_dashboard() -> tuple[str | None, dict[str, str]]:
    """Its HOST:PORT, and the headers that it demands. Blocks."""
    store = KeyValueStore(ray_constants.KV_NAMESPACE_DASHBOARD.decode())
    return store.get(ray_constants.DASHBOARD_ADDRESS) or None, get_auth_headers_if_auth_enabled({})


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def replica_actor_name() -> str:
    return serve.get_replica_context().replica_id.to_full_id_str()


def replica_id_of(actor_name: str) -> str:
    return str(ReplicaID.from_full_id_str(actor_name).unique_id)


def replica_user_config() -> Any:
    """Serve hands it over only after `__init__`, by when a router is answering."""
    return serve.get_replica_context()._deployment_config.user_config


def begin_deleting(application: str) -> None:
    """Serve's own wait is shorter than a drain may be."""
    serve.delete(application, _blocking=False)


def keep_replica_log_open() -> None:
    """NIXL and vLLM call `logging.config.dictConfig` when imported, which closes every handler.

    A restarted controller asks each replica for its handler's file, and replaces the replica if that raises.
    """
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, MemoryHandler):
            handler.close = handler.flush  # type: ignore[method-assign]


def keep_replica_on_loopback() -> None:
    """After `__init__`, Serve opens a gRPC port on every interface, and has no setting for that."""
    serve_replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, "127.0.0.1:0")  # type: ignore[attr-defined]
