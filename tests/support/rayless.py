"""Real routers and workers in processes of their own, with stand-ins for Ray: a folder for the head's store,
and an HTTP server for the dashboard's API. Run as a module, this is one of those processes."""

import asyncio
import contextlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import httpx

from benchmarks.ports import free_port
from orchestrator.config.settings import Config
from orchestrator.operations.counts import worker_report
from orchestrator.operations.reports import Report, Reporter
from tests.support.paths import ROOT
from tests.support.waiting import wait_for
from transfer.rpc.credentials import Credentials

CREDENTIALS = Credentials("token")
HOST = "a-long-name-of-a-pod-raycluster-x7k2p-decode-worker-9fz4q"


class FolderStore:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)

    def get(self, key):
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / key).read_text()

    def put(self, key, value):
        (draft := self._folder / f".{key}").write_text(value)
        draft.replace(self._folder / key)

    def delete(self, key):
        (self._folder / key).unlink(missing_ok=True)

    def keys(self, prefix=""):
        return [path.name for path in self._folder.glob(f"{prefix}[!.]*")]


@contextlib.contextmanager
def http_server(answer):
    """`answer` takes the handler and the body, and gives the status and the bytes. Yields the port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, *headers = answer(self, self.rfile.read(int(self.headers["content-length"] or 0)))
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers[0] if headers else {"content-type": "application/json"}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()


class Dashboard:
    """Each pool has one replica, whatever its target."""

    def __init__(self):
        self.awake = threading.Event()
        self.reset()

    def reset(self):
        self.targets, self.orders, self.message = {"prefill": 1, "decode": 1}, [], ""
        self.awake.set()

    def answer(self, request, body):
        self.awake.wait()
        if request.command == "POST":
            self.orders.append((request.path.split("/")[-2], json.loads(body)["target_num_replicas"]))
            self.targets.update(self.orders[-1:])
            return 200, b"{}"
        deployments = {
            role: {"target_num_replicas": target, "replicas": [{"state": "RUNNING"}], "message": self.message}
            for role, target in self.targets.items()
        }
        return 200, json.dumps({"applications": {"baton": {"deployments": deployments}}}).encode()


class Process:
    def __init__(self, *arguments):
        self._command = [sys.executable, "-m", __name__, json.dumps(arguments)]
        self.start()

    def start(self):
        # It ends with its standard input, and so with the test run.
        self._process = subprocess.Popen(self._command, cwd=ROOT, stdin=subprocess.PIPE)

    def kill(self):
        self._process.kill()
        self._process.communicate()

    @contextlib.contextmanager
    def suspended(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


class Router(Process):
    model = "test"

    def __init__(self, folder, settings, dashboard_port):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {settings['admin_key']}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        super().__init__("router", str(folder), settings | {"port": port}, dashboard_port)

    def wait_until_ready(self):
        def ready():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_for(ready, "the router", 180, period=0.3)

    @contextlib.contextmanager
    def stopped(self):
        self.kill()
        try:
            yield
        finally:
            self.start()
            self.wait_until_ready()


async def _workers(folder, settings):
    from workers.server.worker import start_worker

    config, directory = Config(**settings), FolderStore(f"{folder}/directory")

    async def run(role):
        worker = await start_worker(config.worker(role, host="127.0.0.1", threads=1, credentials=CREDENTIALS))
        blank, store = Report(worker.id, role, f"{role[:3]}12345", HOST), FolderStore(f"{folder}/reports")
        directory.put(worker.id, worker.address)
        await Reporter(store, lambda: worker_report(blank, worker.status(metrics=True))).run()

    await asyncio.gather(*map(run, config.pools))


async def _router(folder, settings, dashboard_port):
    from orchestrator.api.app import create_app
    from orchestrator.cluster.http import HttpServer
    from orchestrator.operations import dashboard, inspector, recorder, routes, scaler
    from orchestrator.routing.dispatcher import Dispatcher
    from workers.api.client import WorkerClient

    class Notes(dict):
        async def get(self, key):
            return super().get(key)

        async def put(self, key, value):
            self[key] = value

    async def locate():
        return f"127.0.0.1:{dashboard_port}", {}

    config, directory = Config(**settings), FolderStore(f"{folder}/directory")
    connect = partial(WorkerClient, credentials=CREDENTIALS)
    dispatcher = Dispatcher(max_requests=config.max_requests, pools=config.pools, connect=connect)
    blank = Report(f"router-{os.getpid()}", "router", str(os.getpid()), HOST)
    reporter = Reporter(FolderStore(f"{folder}/reports"), recorder.Recorder(blank).measure)
    looks = inspector.Inspector(CREDENTIALS, reporter.read, dispatcher.slow_workers, lambda: dispatcher.ready)
    app = create_app(dispatcher, config.api())
    routes.add_routes(app, "test", looks, scaler.Scaler(dashboard.Dashboard("baton", locate), Notes(), None))
    server = HttpServer(app, config.host, config.port, 0)
    directory.put(f"at-{config.port}", blank.id)
    while True:
        server.check_health()
        members = {key: directory.get(key) for key in directory.keys()}  # noqa: SIM118
        looks.routers = [members.pop(key) for key in list(members) if key.startswith("at-")]
        looks.workers = members
        await dispatcher.follow(members)
        await reporter.post()
        await asyncio.sleep(0.5)


if __name__ == "__main__":
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    role, *arguments = json.loads(sys.argv[1])
    asyncio.run({"workers": _workers, "router": _router}[role](*arguments))
