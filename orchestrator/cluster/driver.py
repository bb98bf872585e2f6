"""The child of `baton serve`: deploys the application, shows progress, and stops when its input ends.

The first line of that input has the settings, and each later one all changes to them.
"""

import contextlib
import json
import logging
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatusOverview
from rich.console import Console

from orchestrator.cluster.application import bind, preloaded_module
from orchestrator.cluster.connect import join_ray, start_dashboard, start_ray
from orchestrator.cluster.cores import reserve_cores
from orchestrator.cluster.fork_server import start_fork_servers
from orchestrator.cluster.live_settings import publish
from orchestrator.cluster.progress import banner, progress, start_failure
from orchestrator.cluster.ray_internals import begin_deleting
from orchestrator.cluster.reporting import forget_reports
from orchestrator.cluster.resources import check_gpus
from orchestrator.cluster.supervisor import FAILURE_REPORTED, kill_session
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config

POLL_SECONDS = 0.25
CHECK_SECONDS = 1.0
REMIND_SECONDS = 15
"""Without a terminal, how often a start that shows no change says that it goes on."""
STOP_MARGIN_SECONDS = 15
"""What a stop may take beyond the drain, before everything is killed."""


class DeploymentError(Exception):
    """The deployment cannot go on."""


class Driver:
    def __init__(self, config: Config, scratch: Path | None) -> None:
        """`scratch` is for an embedded Ray; a cluster that is joined has its own folders."""
        self._config = config
        self._scratch = scratch
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._dashboard: str | None = None
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._must_delete = False
        """Whether killing this session would cut requests, or leave the application behind in a cluster."""
        self._changes: dict[str, Any] = {}
        """Of the live settings, as the supervisor last sent them."""

    def run(self) -> None:
        threading.Thread(target=self._read_input, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            self._say(f"baton: {error if isinstance(error, DeploymentError | ConfigError) else repr(error)}")
        finally:
            try:
                if self._must_delete:
                    self._delete()
            except Exception as error:
                self._say(f"baton: cannot delete the application {self._config.name}: {error!r}")
            finally:
                self._exit()

    def _serve(self) -> None:
        config = self._config
        if config.address:
            self._say(f"Joining Ray at {config.address}")
            join_ray(config.address)
        else:
            assert self._scratch
            self._say("Starting Ray")
            start_ray(self._scratch, dashboard_port=config.dashboard_port if config.dashboard else None)
            check_gpus(config, ray.cluster_resources())
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        # The routers listen for themselves. Serve's proxy would cost many times as much for each token.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        if config.name in serve.status().applications:
            raise DeploymentError(
                f"the cluster already runs an application named {config.name}; stop it, or change --name"
            )
        if config.address:
            from orchestrator.cluster.scaling import reset_planner  # Slow, and an embedded Ray is new.

            reset_planner(config.name)
            forget_reports(config.name)
        published: dict[str, Any] = {}
        publish(config.name, published)
        with self._lock:
            self._must_delete = bool(config.address)
        target = serve.RunTarget(
            bind(config), name=config.name, route_prefix=None, external_scaler_enabled=True
        )
        (router,) = serve.run_many([target], wait_for_applications_running=False)
        # The dashboard takes seconds of CPU to start. Without a core to spare, the replicas come first.
        if len(os.sched_getaffinity(0)) > sum(config.pools.values()) + config.routers:
            self._start_dashboard()
        if url := self._wait_until_ready(router):
            with self._lock:
                self._must_delete = True
            print(banner(config, url, self._dashboard, os.environ.get("RAY_AUTH_TOKEN_PATH")), flush=True)
        while not self._stop.wait(CHECK_SECONDS):
            self._check_alive()
            if (changes := self._changes) != published:
                publish(config.name, published := changes)
        self._say("Stopping once the running requests end. Interrupt again to stop at once.")

    def _start_dashboard(self) -> None:
        """It forks, so it must precede a handle's first call, which starts gRPC's threads."""
        if self._scratch and self._config.dashboard and not self._dashboard:
            self._dashboard = start_dashboard(self._scratch)

    def _wait_until_ready(self, router: DeploymentHandle[Any]) -> str | None:
        """The URL of the API, or None if told to stop first."""
        shown, seconds, began = None, self._config.start_seconds, time.monotonic()
        with self._console.status("Starting") as spinner:
            while not self._stop.wait(POLL_SECONDS):
                status = self._status()
                if cause := start_failure(status):
                    raise DeploymentError(cause)
                line, waited = progress(status, self._config), time.monotonic() - began
                if self._console.is_terminal:
                    spinner.update(f"{line} ({waited:.0f} s)")
                elif (news := (line, waited // REMIND_SECONDS)) != shown:
                    shown = news
                    self._say(f"{line} ({waited:.0f} s)")
                if status.status == "RUNNING":
                    self._start_dashboard()
                    urls = router.broadcast("url_if_ready").results()
                    if len(urls) >= self._config.routers and all(urls):
                        return str(urls[0])
                if waited > seconds:
                    raise DeploymentError(
                        f"not ready after {seconds:g} s ({line}); if that is too short, raise --start-seconds"
                    )
        return None

    def _status(self) -> ApplicationStatusOverview:
        status = serve.status().applications.get(self._config.name)
        if status is None:
            raise DeploymentError(f"the application {self._config.name} was deleted from the cluster")
        return status

    def _check_alive(self) -> None:
        """Nothing here may need Serve's controller: requests go on while it restarts."""
        if not any(node["Alive"] for node in ray.nodes()):
            self._must_delete = False
            raise DeploymentError("Ray's node has died")

    def _delete(self) -> None:
        begin_deleting(self._config.name)
        deadline = time.monotonic() + self._config.drain_seconds + STOP_MARGIN_SECONDS
        while self._config.name in serve.status().applications:
            if time.monotonic() > deadline:
                raise TimeoutError("Serve has not removed it in time")
            time.sleep(POLL_SECONDS)

    def _read_input(self) -> None:
        for line in sys.stdin:
            self._changes = json.loads(line)
        with self._lock:
            self._stop.set()
            if not self._must_delete:
                self._exit()
        time.sleep(self._config.drain_seconds + STOP_MARGIN_SECONDS)
        self._exit()

    def _say(self, line: str) -> None:
        with contextlib.suppress(OSError):  # The terminal may be gone.
            self._console.print(line)

    def _exit(self) -> None:
        """The supervisor cleans up too, unless it was killed."""
        with contextlib.suppress(OSError):
            self._console.show_cursor()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Ray would report its own end.
        kill_session(os.getpid())
        if self._scratch and self._stop.is_set():
            shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0 if self._stop.is_set() else FAILURE_REPORTED)


def main() -> None:
    scratch = Path(sys.argv[1]) if sys.argv[1] else None
    if not (settings := sys.stdin.readline()):  # The supervisor was killed while it checked them.
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        return
    config = Config(**json.loads(settings))
    if config.prefill_cores:
        reserve_cores(config.prefill_cores)
    if scratch:
        start_fork_servers(scratch, preloaded_module(config))
    Driver(config, scratch).run()
