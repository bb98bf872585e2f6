"""Starts an embedded Ray, or joins a cluster."""

import contextlib
import logging
import os
from pathlib import Path

import ray

from orchestrator.cluster.folders import ensure_ray_token, ray_folder
from orchestrator.cluster.ray_internals import JobWithoutDriverPaths, init_on_loopback

OBJECT_STORE_BYTES = 100 * 2**20
"""Near Ray's minimum: nothing of Baton's passes through the object store."""


def start_ray(scratch: Path, *, dashboard: bool = False, dashboard_port: int | None = None) -> dict[str, str]:
    """Start a Ray on loopback and connect to it. The process must have `embedded_environment`.

    Returns Ray's addresses, among them `gcs_address` and `webui_url`.
    """
    ensure_ray_token(Path(os.environ["RAY_AUTH_TOKEN_PATH"]))
    # Ray's dashboard process asks cloud metadata services where it runs, unless its home has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = str(scratch)
    try:
        with contextlib.chdir(scratch):  # Ray's processes inherit it.
            return init_on_loopback(
                ray_folder(scratch),
                job_config=JobWithoutDriverPaths(),
                include_dashboard=dashboard,
                dashboard_host="127.0.0.1",
                dashboard_port=dashboard_port if dashboard else None,
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}},
                logging_level=logging.ERROR,
            )
    finally:
        os.environ["HOME"] = home


def join_ray(address: str) -> None:
    ray.init(address=address, job_config=JobWithoutDriverPaths(), logging_level=logging.ERROR)
