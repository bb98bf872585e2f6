"""Starts an embedded Ray, or joins a cluster."""

import contextlib
import logging
import os
import secrets
from pathlib import Path

import ray

OBJECT_STORE_BYTES = 100 * 2**20
"""Near Ray's minimum: nothing of Baton's passes through the object store."""


def start_ray(scratch: Path, *, dashboard: bool = False, dashboard_port: int | None = None) -> dict[str, str]:
    """Start a Ray on loopback and connect to it. The process must have `embedded_environment`.

    Returns Ray's addresses, among them `gcs_address` and `webui_url`.
    """
    _ensure_token(Path(os.environ["RAY_AUTH_TOKEN_PATH"]))
    # Ray's dashboard process asks cloud metadata services where it runs, unless its home has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = str(scratch)
    try:
        with contextlib.chdir(scratch):  # As in `join_ray`.
            context = ray.init(
                address="local",
                include_dashboard=dashboard,
                dashboard_host="127.0.0.1",
                dashboard_port=dashboard_port if dashboard else None,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}},
                logging_level=logging.ERROR,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch),
            )
    finally:
        os.environ["HOME"] = home
    return dict(context.address_info)  # type: ignore[attr-defined]


def join_ray(scratch: Path, address: str) -> None:
    # Ray puts the working directory first on every actor's import path, where a `workers` would hide ours.
    with contextlib.chdir(scratch):
        ray.init(address=address, logging_level=logging.ERROR)


def _ensure_token(path: Path) -> None:
    """Ray makes a missing token only in its home, where the user would not find it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(path, "x", opener=_private) as file:
        file.write(secrets.token_hex(32))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
