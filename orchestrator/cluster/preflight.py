"""Finds what would stop a deployment, before Ray starts."""

import math
import os
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from orchestrator.api.keys.keyring import Keyring
from orchestrator.chat.model import load_model
from orchestrator.cluster.cores import split_cores
from orchestrator.cluster.environment import ray_token_path
from orchestrator.cluster.folders import ensure_ray_token
from orchestrator.cluster.tier_checks import check_tiers
from orchestrator.config.errors import ConfigError
from orchestrator.config.live import changes_between, with_changes
from orchestrator.config.permissions import require_protected
from orchestrator.config.settings import Config
from workers.api.vllm_options import UnsupportedError
from workers.api.vllm_requirements import check_heads, check_shared_memory
from workers.checkpoint.files import Checkpoint, locate, require_protected_code
from workers.engines.torch.servable import check_servable


def preflight(config: Config) -> Config:
    """Returns the config with the model named so that any process finds it.

    Raises `ConfigError` or `CheckpointError`.
    """
    api = config.api()
    if config.tls_dir and not config.address:  # A cluster's nodes have their own files.
        config.tls()
        config = config.model_copy(update={"tls_dir": str(Path(config.tls_dir).expanduser().absolute())})
    if config.keys_file and ((keys := Path(config.keys_file).expanduser()).exists() or not config.address):
        Keyring(api)
        config = config.model_copy(update={"keys_file": str(keys.absolute())})
    config = check_tiers(config)
    if config.slots and not config.address:
        raise ConfigError("slots needs nodes that declare them; give --address, or turn slots off")
    if config.prefill_cores:
        split_cores(config.prefill_cores)
    if config.address == "auto":
        config = config.model_copy(update={"address": _own_cluster()})
    elif config.address:
        _check_reachable(config.address)
    elif config.dashboard and config.dashboard_port:
        _check_free("127.0.0.1", config.dashboard_port, "--dashboard-port")
    # In a cluster the routers may run elsewhere, but nobody would then ask for loopback.
    if not config.address or api.on_loopback:
        _check_free(config.host, config.port, "--port")
    checkpoint = locate(config.model, config.revision, weights=False)
    config = config.model_copy(update={"revision": checkpoint.commit})
    if config.engine == "torch":
        check_servable(checkpoint, memory=math.inf if config.address else None)
    elif not config.address and find_spec(engine := config.engine) is None:
        needed = {"vllm": "vLLM", "sglang": "SGLang"}[engine]
        raise ConfigError(
            f"--engine {engine} needs {needed}; run pip install '.[{engine}]' in a clone of Baton"
        )
    if config.engine == "vllm":
        _check_ranks(config, checkpoint)
    name = load_model(config.api()).name
    model, revision = config.model, config.revision
    # A cluster's nodes download for themselves; here, once is enough, and the user sees its progress.
    if not config.address or Path(model).expanduser().is_dir():
        checkpoint = locate(model, revision, weights=not config.address)
        model, revision = str(checkpoint.path.absolute()), None
        pools = (config.pool_vllm_options(role) | config.pool_sglang_options(role) for role in config.pools)
        if any(options.get("trust_remote_code") for options in pools):
            require_protected_code(checkpoint)  # Each worker checks too, but only once Ray has started.
    _check_ray_token(config)
    return config.model_copy(update={"model": model, "revision": revision, "served_model_name": name})


def check_changes(asked: Config, running: Config, wanted: Config) -> dict[str, Any]:
    """The changes for a server that was `asked` for, and so is `running`. Raises as `preflight` does."""
    changes = changes_between(asked, wanted)
    if "served_model_name" in changes:
        changes["served_model_name"] = wanted.served_model_name or wanted.model
    load_model(with_changes(running, changes).api())
    return changes


def listen(host: str, port: int, *, shared: bool) -> socket.socket:
    """A listening socket. With `shared`, the kernel spreads connections over all that ask for the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, reuse_port=shared)


def _check_ranks(config: Config, checkpoint: Checkpoint) -> None:
    try:
        check_heads(checkpoint.config, config.pool_ranks)
        if not config.address:
            check_shared_memory([config.ranks(role) for role, n in config.pools.items() for _ in range(n)])
    except UnsupportedError as error:
        raise ConfigError(str(error)) from None


def _check_ray_token(config: Config) -> None:
    path = ray_token_path(os.environ)
    if not config.address:
        ensure_ray_token(path)
    elif os.path.lexists(path) or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        require_protected(path, "Ray's token")


def _own_cluster() -> str:
    """Ray's own search trusts a file in /tmp/ray, and the command line of any user's process."""
    if (address := os.environ.get("RAY_ADDRESS") or "auto") != "auto":
        return address
    found: set[str] = {
        argument.removeprefix("--gcs-address=")
        for process in psutil.process_iter(["name", "uids", "cmdline"])
        if process.info["name"] == "raylet" and process.info["uids"].real == os.getuid()
        for argument in process.info["cmdline"] or ()
        if argument.startswith("--gcs-address=")
    }
    if len(found) != 1:
        running = f"the Ray clusters at {' and '.join(sorted(found))}" if found else "no Ray node"
        raise ConfigError(f"--address is auto, but you run {running} on this host; give a head's HOST:PORT")
    return found.pop()


def _check_free(host: str, port: int, flag: str) -> None:
    try:
        listen(host, port, shared=False).close()
    except OSError as error:
        reason = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason}; choose another {flag} or --host"
        ) from None


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise ConfigError(f"--address is {address!r}; give the HOST:PORT of a Ray head, or auto") from None
    except OSError as error:
        raise ConfigError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
