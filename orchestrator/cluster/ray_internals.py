"""All that Baton uses of Ray beyond its public interface. Check this file when Ray's version changes."""

import logging
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import ray_constants
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.experimental import internal_kv
from ray.job_config import JobConfig
from ray.serve._private import replica as serve_replica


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


def init_on_loopback(folder: Path, **options: Any) -> dict[str, str]:
    """Start a Ray that keeps its files in `folder`, which it makes writable by all. Returns its addresses."""
    context = ray.init(address="local", _node_ip_address="127.0.0.1", _temp_dir=str(folder), **options)
    return dict(context.address_info)  # type: ignore[attr-defined]


def locate_dashboard() -> tuple[str | None, dict[str, str]]:
    """Its HOST:PORT, and the headers that it demands. Blocks."""
    store = KeyValueStore(ray_constants.KV_NAMESPACE_DASHBOARD.decode())
    return store.get(ray_constants.DASHBOARD_ADDRESS) or None, get_auth_headers_if_auth_enabled({})


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def replica_actor_name() -> str:
    return serve.get_replica_context().replica_id.to_full_id_str()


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
