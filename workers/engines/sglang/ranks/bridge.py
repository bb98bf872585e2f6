"""Stands where SGLang's tokenizer manager would: it brings the worker's commands and takes back what came of
them. All of it runs on the scheduler's thread, between its steps.
"""

import json
import os
import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from sglang.srt.managers.io_struct import AbortReq, BatchTokenIDOutput
from sglang.srt.runtime_context import get_disagg, get_parallel

from transfer.rpc.tracing import PROBE_TENANT
from workers.api.request import Finish, Output
from workers.checkpoint.files import Checkpoint
from workers.engines.sglang.messages import (
    SOCKET_VARIABLE,
    Commit,
    Drop,
    Failure,
    Generated,
    Held,
    Load,
    Report,
    Submit,
)
from workers.engines.sglang.ranks import outputs, sampling
from workers.engines.sglang.ranks.grammar import Grammar
from workers.engines.sglang.ranks.limits import describe
from workers.engines.sglang.ranks.load import LoadMeter
from workers.engines.sglang.ranks.memory import Memory
from workers.engines.sglang.ranks.order import Order
from workers.engines.sglang.ranks.service import RankService
from workers.engines.sglang.ranks.writes import Writes

_EAGER_ROUNDS = 2
"""A command can take SGLang so many more rounds of its loop to act on."""
_LONGEST_WAIT_MILLISECONDS = 500


@dataclass
class Room:
    submit: Submit
    native: Any = None
    """SGLang's `Req`."""
    slot: int = -1
    """Its row in the side buffers."""
    sent_all: bool = False
    committed: bool = False
    dropped: bool = False
    failure: str = ""
    drafts: tuple[int, int] = (0, 0)
    """The verifying steps and the accepted drafts that have been counted."""
    retractions: int = 0

    @property
    def length(self) -> int:
        return len(self.submit.request.prompt) + len(self.submit.request.generated)

    @property
    def is_probe(self) -> bool:
        return self.submit.request.tenant == PROBE_TENANT


class Bridge:
    def __init__(self) -> None:
        self.rooms: dict[int, Room] = {}
        self._worker: Connection | None = None
        self._reports: list[Report] = []
        self._load: Load | None = None
        self._writes: Writes | None = None
        self._order = Order()
        self._quiet_rounds = 0

    def start(self, scheduler: Any, args: Any) -> None:
        """`args` is SGLang's `KVArgs`, or None without a prefill pool."""
        self._scheduler, self._is_first = scheduler, get_parallel().tp_rank == 0
        self._meter = LoadMeter(scheduler)
        store = None
        if args:
            self._memory = Memory(scheduler, args)
            store = self._memory.store
        address = f"{os.environ[SOCKET_VARIABLE]}-{get_parallel().tp_rank}"
        path = Path(scheduler.model_config.model_path)
        self._service = RankService(
            address, store, Checkpoint(path, json.loads((path / "config.json").read_bytes()))
        )
        hello = describe(scheduler, args, store, address)
        if scheduler.disaggregation_mode.value == "prefill":
            self._writes = Writes(max(hello.pool_pages.values()), args.page_size, self._memory.device)
        # A decode server looks at its transfers only once in so many rounds.
        self._eager_rounds = _EAGER_ROUNDS * get_disagg().disaggregation_decode_polling_interval
        scheduler.max_req_input_len = hello.max_length - 1
        self._worker = Client(os.environ[SOCKET_VARIABLE])
        self._worker.send(hello)
        self._poller = select.poll()
        self._poller.register(self._worker, select.POLLIN)

    def report_failure(self, error: Exception) -> None:
        failure = Failure(f"{type(error).__name__}: {error}")
        with suppress(OSError):
            if self._worker:
                self._worker.send([failure])
            else:
                Client(os.environ[SOCKET_VARIABLE]).send(failure)

    def pull(self, received: list[Any] | None, _: Any) -> list[Any] | None:
        """At the top of each round. While nothing happens it waits, ever longer, where SGLang would spin."""
        assert self._worker
        if self._quiet_rounds:
            self._meter.end_step()
        self._flush()
        self._quiet_rounds += 1
        if received is not None:
            waits = self._quiet_rounds - self._eager_rounds
            timeout = min(2 ** min(waits - 1, 16), _LONGEST_WAIT_MILLISECONDS) if waits > 0 else 0
            while self._poller.poll(timeout):
                try:
                    received.append(self._worker.recv())
                except (EOFError, OSError):
                    os._exit(0)
                timeout, self._quiet_rounds = 0, 1
        return received

    def obey(self, process: Callable[[Any, Any], None], scheduler: Any, command: Any) -> None:
        """On every rank, in the same round."""
        match command:
            case Submit():
                self.rooms[command.room] = Room(command)
                mode, vocab_size = scheduler.disaggregation_mode.value, scheduler.model_config.vocab_size
                process(scheduler, sampling.translate(command, mode, vocab_size))
            case Commit():
                room = self.rooms[command.room]
                self._memory.unpack_first_token(room.slot, command.room)
                self._constrain(room)
                room.committed = True
            case Drop():
                room = self.rooms.pop(command.room)
                room.dropped = True
                self._order.forget(room.native)
                if not (room.sent_all or room.native.finished()):
                    process(scheduler, AbortReq(rid=sampling.request_id(command.room)))
            case _:
                return process(scheduler, command)
        self._meter.commands += 1

    def adopt(self, native: Any, scheduler: Any, *_: Any, **__: Any) -> None:
        room = self.rooms[int(native.rid, 16)]
        room.native = native
        sampling.adapt(native, room.submit)
        self._order.place(native, room.submit.request, scheduler.tree_cache)
        # A sink's grammar is compiled while its pages are on their way.
        if not (room.submit.handoff and scheduler.disaggregation_mode.value == "decode"):
            self._constrain(room)

    def begin_step(self, scheduler: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._quiet_rounds = 0
        self._meter.begin_step(batch, self._is_probe)
        self._order.note_step(batch)
        if self._writes:
            self._writes.note_step(batch.out_cache_loc)
        # Otherwise the next round tells of this step, together with what it gave.
        if self._reports or not (self._load and self._load.stepping):
            self._flush()

    def report_computed(
        self, room: Room, length: int, kv: Any, states: Sequence[Any] | None, slot: int
    ) -> None:
        assert self._writes
        if room.sent_all:
            self._memory.pack_first_token(slot)
        pages = self._memory.pages(kv, states, slot if room.sent_all else None)
        written = self._writes.last_steps(kv)
        self._reports.append(Held(room.submit.room, length, pages, room.native.cached_tokens, written))

    def report_reserved(self, room: Room, kv: Any, states: Sequence[Any], slot: int) -> None:
        room.slot = slot
        self._order.note_reserved(room.native)
        self._reports.append(Held(room.submit.room, room.length, self._memory.pages(kv, states, slot)))

    def send_output(self, _: Any, output: Any, *__: Any, **___: Any) -> None:
        if not self._is_first:
            return
        if isinstance(output, AbortReq) and (room := self.rooms.get(int(output.rid, 16))):
            self._report(room, [outputs.failure(room.submit.request, room.native, output.finished_reason)])
        elif isinstance(output, BatchTokenIDOutput):
            for row, id in enumerate(output.rids):
                if room := self.rooms.get(int(id, 16)):
                    self._report(room, outputs.read_row(output, row, room.submit.request, room.native))

    def _report(self, room: Room, new: list[Output]) -> None:
        native, request = room.native, room.submit.request
        if room.failure and new and new[-1].error:
            new = [Output(request.id, None, Finish.ERROR, error=room.failure)]
        if new:
            self._reports.append(Generated(room.submit.room, new))
        self._meter.preemptions += native.retraction_count - room.retractions
        room.retractions = native.retraction_count
        if native.spec_verify_ct and not room.is_probe:
            (steps, accepted), room.drafts = (
                room.drafts,
                (native.spec_verify_ct, native.spec_num_correct_drafts),
            )
            self._meter.count_drafts(room.drafts[0] - steps, room.drafts[1] - accepted)

    def _constrain(self, room: Room) -> None:
        if room.submit.request.is_constrained:
            room.native.grammar = Grammar(self._service.take_matcher(room.submit.room))

    def _is_probe(self, native: Any) -> bool:
        room = self.rooms.get(int(native.rid, 16))
        return room is not None and room.is_probe

    def _flush(self) -> None:
        assert self._worker
        if self._is_first and (load := self._meter.load()) != self._load:
            self._load = load
            self._reports.insert(0, load)
        if self._reports:
            reports, self._reports = self._reports, []
            self._worker.send(reports)


BRIDGE = Bridge()
"""A process has one scheduler, and hooks are functions."""
