"""A router and its workers as real processes, under a supervisor that stands in for Ray Serve."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from orchestrator.config.api import ApiSettings
from orchestrator.routing.timeouts import Timeouts
from tests.chaos import islands, processes
from tests.support.cluster import Endpoint, free_port
from tests.support.waiting import wait_for
from transfer.protocol.settings import HandoffSettings
from transfer.rpc.credentials import Credentials
from workers.api.client import WorkerClient
from workers.api.config import EngineConfig, WorkerConfig

ZYGOTE = multiprocessing.get_context("forkserver")
ZYGOTE.set_forkserver_preload([__name__])
CREDENTIALS = Credentials("chaos")

# Serving's time-outs, shortened so that a fault takes seconds.
HASTY = {"lease_seconds": 4.0, "silence_seconds": 4.0, "quarantine_seconds": 12.0}
TIMEOUTS = Timeouts(poll_period=0.5, poll_timeout=1.75, missed_polls=2, slow_worker=3.0)
STOP_SECONDS = 5.5
"""A stopped worker wakes after all of those have run out, and finds that it has been given up."""


class Node:
    """One process. A worker's place in the pool outlasts it: its replacement has the same `slot`."""

    def __init__(self, role, slot, island, serve, log, *args):
        self.role, self.slot, self.island = role, slot, island
        self.id = self.address = None
        self.doomed = self.stopped = False
        self.struck = Counter()
        self.pipe, theirs = ZYGOTE.Pipe()
        self.process = ZYGOTE.Process(target=processes.main, args=(serve, theirs, log, *args))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()
        self.sent = self.done = 0
        self._lock = threading.Lock()

    def tell(self, *order):
        with self._lock, contextlib.suppress(OSError):
            self.sent += 1
            self.pipe.send(order)

    def arm(self, fault, *args):
        """Call a method of the worker's `Saboteur`, and wait until it has been."""
        self.tell(fault, *args)
        wait_for(
            lambda: self.done == self.sent or self.pipe.closed, f"{self.id} to arm {fault}", period=0.005
        )

    def kill(self):
        self.doomed = True
        self.process.kill()

    def resident_bytes(self):
        return psutil.Process(self.pid).memory_info().rss


class Pool(Endpoint):
    """Replaces each worker that dies or asks for a restart, and wakes each that a fault has stopped."""

    def __init__(self, model, sizes, *, engine, handoff, worker, islanders, standing, port, **options):
        super().__init__(port, "test")
        self.struck = Counter()
        """The faults so far, by name."""
        self.restarts, self.crashes = [], []
        """Why workers asked for a restart, and the deaths that no fault explains."""
        self.nodes = {}
        self._sizes, self._islanders, self._standing = sizes, islanders, standing
        self._config = lambda role, host: WorkerConfig(
            role, engine, HandoffSettings(host=host, **handoff), **worker
        )
        self._router = port, ApiSettings(str(model), "test"), {"pools": sizes, **options}
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._island_numbers = itertools.cycle(range(2, 255))
        self._lock = threading.RLock()
        self._closed = False
        self._watchers = []

    @property
    def router(self):
        return self.nodes["router", 0]

    def serving(self, role=None):
        nodes = [node for node in list(self.nodes.values()) if node.address and not node.doomed]
        return [node for node in nodes if role in (None, node.role)]

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def start(self):
        for role, count in {"router": 1, **self._sizes}.items():
            for slot in range(count):
                self._launch(role, slot)
        self.wait_whole()

    def wait_whole(self):
        """Wait until the router sees every worker."""

        def whole():
            assert not self.crashes, f"{self.crashes}\n{self.log()}"
            ids = {node.id for node in self.serving() if not node.stopped}
            ready = self.router.id and not self.router.doomed and len(ids) == sum(self._sizes.values())
            return ready and self.http.get("/health").is_success and {w["id"] for w in self.workers()} == ids

        wait_for(whole, lambda: f"a whole pool:\n{self.log()}", 400, 0.2)

    def heal(self):
        """End all faults, and wait until every worker is there and has every page back."""
        for node in self.serving():
            node.arm("disarm")
        self.wait_whole()
        self.wait_idle()

    def close(self):
        with self._lock:
            self._closed = True
            for node in self.nodes.values():
                node.kill()
        for watcher in self._watchers:
            watcher.join()
        self.http.close()
        self._log.close()

    def _launch(self, role, slot):
        island = None
        if role == "router":
            work = processes.router, self._log.name, *self._router
        else:
            host = islands.MAINLAND if self._islanders else "127.0.0.1"
            if slot in self._islanders:
                island = islands.Island(next(self._island_numbers), os.getpid())
                host = island.address
            work = processes.worker, self._log.name, self._config(role, host), island
        with self._lock:
            if not self._closed:
                node = self.nodes[role, slot] = Node(role, slot, island, *work)
                self._watchers.append(threading.Thread(target=self._watch, args=(node,), daemon=True))
                self._watchers[-1].start()

    def _watch(self, node):
        with contextlib.suppress(EOFError, ConnectionError), node.pipe:
            while True:
                self._hear(node, *node.pipe.recv())
        node.process.join()
        if node.island:
            islands.remove(node.island)
        if not node.doomed and node.process.exitcode != -signal.SIGKILL:
            self.crashes.append(f"{node.id or node.role} ended with {node.process.exitcode}")
        node.doomed = True
        self._announce()
        if node.id:
            self._launch(node.role, node.slot)

    def _hear(self, node, *report):
        match report:
            case "ready", id, address:
                if node.island:
                    node.island.join()
                for order in self._standing if address else ():
                    node.tell(*order)
                node.id, node.address = id, address
                self._announce()
            case ("done",):
                node.done += 1
            case "unhealthy", reason:
                self.restarts.append(reason)
                node.kill()
            case "struck", name, stopping:
                node.stopped = stopping
                with self._lock:
                    self.struck[name] += 1
                node.struck[name] += 1
                if stopping:
                    node.process.join(STOP_SECONDS)
                    if node.process.is_alive():
                        os.kill(node.pid, signal.SIGCONT)
                    node.stopped = False

    def _announce(self):
        with self._lock:
            self.router.tell({node.id: node.address for node in self.serving()})


@contextlib.contextmanager
def pool(model, prefill=2, decode=2, *, transport="grpc", islanders=(), standing=(), hasty=True, **settings):
    """A whole `Pool`. `settings` are the engine's, or `max_requests`, `port` and `probe_seconds`.

    In each role, the workers whose slots are in `islanders` live on islands. All get the `standing` faults.
    """
    own = {"max_requests": 2048, "port": free_port()}
    own = {key: settings.pop(key, default) for key, default in own.items()}
    worker = {"probe_seconds": settings.pop("probe_seconds", WorkerConfig.probe_seconds)}
    engine = {"dtype": "float32", "device": "cpu", "deterministic": True, "cache_tokens": 4096} | settings
    made = Pool(
        model,
        {role: count for role, count in (("prefill", prefill), ("decode", decode)) if count},
        engine=EngineConfig(str(model), **engine),
        handoff={"transport": transport, "credentials": CREDENTIALS, **(HASTY if hasty else {})},
        worker=worker,
        islanders=islanders,
        standing=standing,
        timeouts=TIMEOUTS if hasty else Timeouts(),
        connect=partial(WorkerClient, credentials=CREDENTIALS),
        **own,
    )
    with islands.bridge() if islanders else contextlib.nullcontext(), contextlib.closing(made):
        made.start()
        try:
            yield made
        except Exception:
            print(made.log()[-20_000:])
            raise
