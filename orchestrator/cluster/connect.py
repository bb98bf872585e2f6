"""Starts an embedded Ray, or joins a cluster."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import ray

from orchestrator.cluster import launcher
from orchestrator.cluster.folders import ensure_ray_token, ray_folder
from orchestrator.cluster.ray_internals import JobWithoutDriverPaths, init_on_loopback, start_head_dashboard

OBJECT_STORE_BYTES = 100 * 2**20
"""Near Ray's minimum: nothing of Baton's passes through the object store."""


def start_ray(scratch: Path, *, dashboard_port: int | None = None) -> str:
    """Start a Ray on loopback, as yet without its dashboard, and connect to it. Returns its address.

    The process must have `embedded_environment`. If it has started fork servers, the actors come from them.
    """
    ensure_ray_token(Path(os.environ["RAY_AUTH_TOKEN_PATH"]))
    home = str(Path.home())
    with _at_home_in(scratch):
        return init_on_loopback(
            ray_folder(scratch),
            forking=os.environ.get(launcher.FOLDER) == str(scratch),
            job_config=JobWithoutDriverPaths(),
            dashboard_host="127.0.0.1",
            dashboard_port=dashboard_port,
            object_store_memory=OBJECT_STORE_BYTES,
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.ERROR,
        )


def start_dashboard(scratch: Path) -> str:
    """For the Ray that `start_ray` has started. Returns its HOST:PORT, once it answers."""
    with _at_home_in(scratch):
        return start_head_dashboard()


def join_ray(address: str) -> None:
    ray.init(address=address, job_config=JobWithoutDriverPaths(), logging_level=logging.ERROR)


@contextlib.contextmanager
def _at_home_in(scratch: Path) -> Iterator[None]:
    """Ray's processes inherit this home and working directory."""
    # Ray's dashboard process asks cloud metadata services where it runs, unless its home has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ["HOME"] = str(scratch)
    try:
        with contextlib.chdir(scratch):
            yield
    finally:
        os.environ["HOME"] = home
