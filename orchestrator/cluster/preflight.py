"""Finds what would stop a deployment, before Ray starts."""

import math
import os
import socket
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.chat.model import load_model
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from transfer.rpc.credentials import CredentialsError, load_tls
from workers.checkpoint.files import locate
from workers.engines.torch.servable import check_servable


def preflight(config: Config) -> Config:
    """Returns the config with the model named so that any process finds it.

    Raises `ConfigError` or `CheckpointError`.
    """
    api = config.api()
    if config.tls_dir and not config.address:  # A cluster's nodes have their own files.
        config = config.model_copy(update={"tls_dir": _checked_tls(config.tls_dir)})
    if config.slots and not config.address:
        raise ConfigError("slots needs nodes that declare them; give --address, or turn slots off")
    if config.address:
        _check_reachable(config.address)
    elif config.dashboard and config.dashboard_port:
        _check_free("127.0.0.1", config.dashboard_port, "--dashboard-port")
    # In a cluster the routers may run elsewhere, but nobody would then ask for loopback.
    if not config.address or api.on_loopback:
        _check_free(config.host, config.port, "--port")
    if config.engine == "torch":
        check_servable(locate(config.model, weights=False), memory=math.inf if config.address else None)
    elif not config.address and find_spec("vllm") is None:
        raise ConfigError("--engine vllm needs vLLM; run pip install '.[vllm]' in a clone of Baton")
    name = load_model(api).name
    model = config.model
    # A cluster's nodes download for themselves; here, once is enough, and the user sees its progress.
    if not config.address or Path(model).expanduser().is_dir():
        model = str(locate(model, weights=not config.address).path.absolute())
    return config.model_copy(update={"model": model, "served_model_name": name})


def listen(host: str, port: int, *, shared: bool) -> socket.socket:
    """A listening socket. With `shared`, the kernel spreads connections over all that ask for the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, reuse_port=shared)


def _checked_tls(folder: str) -> str:
    try:
        load_tls(folder)
    except CredentialsError as error:
        raise ConfigError(f"tls_dir: {error}") from None
    return str(Path(folder).expanduser().absolute())


def _check_free(host: str, port: int, flag: str) -> None:
    try:
        listen(host, port, shared=False).close()
    except OSError as error:
        reason = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "no such host"
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason}; choose another {flag} or --host"
        ) from None


def _check_reachable(address: str) -> None:
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise ConfigError(f"--address is {address!r}; give the HOST:PORT of a Ray head, or auto") from None
    except OSError as error:
        raise ConfigError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
