"""A router's handle on one builder process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe

from orchestrator.chat.grammar import builder
from orchestrator.chat.grammar.builder import STOP, CompilerUnavailable, Order, Outcome

_POLL_SECONDS = 0.02
# Isolated, and then given the router's path, it imports nothing that the router would not.
_MAIN = f"import sys; sys.path = sys.argv[2:]; from {builder.__name__} import serve; serve(int(sys.argv[1]))"


class BuilderClient:
    """For one thread. The process ends with the router, since their connection then closes."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _MAIN, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Out of reach of a terminal's Ctrl-C.
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def build(self, order: Order, seconds: float, wanted: Callable[[], bool]) -> Outcome:
        """Returns within `seconds`, and with None soon after the grammar is no longer `wanted`."""
        # Killing the process also ends a send or a receive that is stuck.
        deadline = threading.Timer(seconds, self._process.kill)
        deadline.daemon = True
        deadline.start()
        try:
            self._connection.send(order)
            while not self._connection.poll(_POLL_SECONDS):
                if not wanted():
                    self._connection.send(STOP)
                    break
            outcome: Outcome = self._connection.recv()
            return outcome
        except (EOFError, OSError):
            self.close()
            return CompilerUnavailable("The request's schemas were not compiled in time. Retry shortly.")
        finally:
            deadline.cancel()

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
