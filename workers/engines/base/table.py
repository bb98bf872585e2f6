"""The sequences that an engine has, and what their owners have yet to hear."""

from collections.abc import Callable
from typing import Generic, TypeVar

from transfer.pages.reservations import JobFailure, PrefillJob, Reservation
from workers.api.request import Output
from workers.engines.base.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class SequenceTable(Generic[S]):
    """Outputs and failures wait here until `flush`, so that no call into an engine calls its caller back."""

    def __init__(self) -> None:
        self.sequences: dict[str, S] = {}
        # By `id()`, since a request may have a quarantined reservation and a new one at once.
        self._reserved: dict[int, S] = {}
        self._outputs: list[Output] = []
        self._failures: dict[str, tuple[PrefillJob, JobFailure]] = {}

    def require_new(self, id: str) -> None:
        if id in self.sequences:
            raise ValueError(f"the id {id!r} is in use on this worker")

    def add_reserved(self, sequence: S) -> None:
        self._reserved[id(sequence.reservation)] = sequence

    def reserved(self, reservation: Reservation) -> S:
        return self._reserved[id(reservation)]

    def pop_reserved(self, reservation: Reservation) -> S:
        return self._reserved.pop(id(reservation))

    def add_output(self, output: Output) -> None:
        self._outputs.append(output)

    def add_failure(self, job: PrefillJob, failure: JobFailure) -> None:
        self._failures[job.id] = job, failure

    def drop_pending(self, id: str) -> None:
        self._failures.pop(id, None)
        self._outputs = [output for output in self._outputs if output.request_id != id]

    def flush(self, emit: Callable[[list[Output]], None]) -> None:
        # One at a time, since a callback may cancel another job.
        while self._failures:
            job, failure = self._failures.pop(next(iter(self._failures)))
            job.on_failure(failure)
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            emit(outputs)
