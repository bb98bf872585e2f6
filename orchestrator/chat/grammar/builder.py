"""The process that builds grammars for a router, one at a time, each in a fork with limits of its own.

llguidance cannot be interrupted, and its own limits miss some schemas. A fork can be killed, and gives all
its memory back. This process stays small and has one thread, so forking it is quick and safe.
"""

import os
import resource
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NamedTuple, NoReturn

from orchestrator.chat.grammar.spec import GrammarSpec, Subject
from orchestrator.config.errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 16 << 20
STOP = None
"""Sent by the router to end the build that is under way, and sent back as that build's outcome."""


class Order(NamedTuple):
    spec: GrammarSpec
    cpu_seconds: float
    memory_bytes: int


class OutOfTime(InvalidRequest):
    """The build used up its processor time."""


class CompilerUnavailable(Exception):
    """The grammar was not built, through no fault of its schemas. The caller may try again."""


Outcome = str | Exception | None


def serve(descriptor: int) -> None:
    """Answers each `Order` with an `Outcome`, until the router's end of the connection closes."""
    router = Connection(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the router ignores it, a fork's status would be lost.
    with suppress(EOFError, ConnectionError):
        while True:
            if (order := router.recv()) is not STOP:  # One that crossed its build's outcome.
                router.send(_supervise(order, router))


def _supervise(order: Order, router: Connection) -> Outcome:
    reports, writer = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        router.close()
        _build(order, writer)
    writer.close()
    subject = order.spec.subject
    try:
        while router not in wait([router, reports]):
            report: Subject | Outcome = reports.recv()
            if not isinstance(report, Subject):
                return report
            subject = report
        return STOP
    except (EOFError, OSError):
        pass  # The fork has died, and its status says of what.
    finally:
        reports.close()
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
    return _cause_of_death(-os.waitstatus_to_exitcode(status), order, subject)


def _build(order: Order, reports: Connection) -> NoReturn:
    try:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), 2
        )  # What llguidance prints as it dies may quote the schema.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (order.memory_bytes, order.memory_bytes))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, order.cpu_seconds)
        grammar = order.spec.build(reports.send)
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise order.spec.subject.refusal(f"the grammar is over {MAX_GRAMMAR_CHARACTERS >> 20} MiB")
        reports.send(grammar)
    except InvalidRequest as refusal:
        reports.send(refusal)
    except MemoryError:
        os.abort()  # As llguidance does.
    except BaseException:  # A panic in llguidance is no `Exception`.
        reports.send(RuntimeError(f"Building a grammar failed:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)


def _cause_of_death(signal_number: int, order: Order, subject: Subject) -> Exception:
    if signal_number == signal.SIGPROF:
        refusal = subject.refusal(f"it takes over {order.cpu_seconds:g} s to compile{subject.blame}")
        return OutOfTime(str(refusal), param=refusal.param)
    if signal_number == signal.SIGABRT:
        return subject.refusal(f"it takes over {order.memory_bytes >> 20} MiB to compile{subject.blame}")
    if signal_number == signal.SIGSEGV:  # llguidance has overflowed its stack.
        return subject.refusal(f"it is too large or nested too deeply{subject.blame}")
    return CompilerUnavailable("The process that was compiling the request's schemas was killed. Retry.")
