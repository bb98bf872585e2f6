"""Baton as one of SGLang's transfer back ends. It moves no bytes: it tells the worker which pages SGLang
holds, and keeps SGLang waiting until the worker has committed or dropped them.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll, KVTransferMetric
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend

from workers.engines.sglang.ranks.bridge import BRIDGE, Room


class _Ended(Exception):
    is_from_another_rank = True
    """So SGLang does not log it. The worker has, if it was a fault."""


class _AnySource:
    """SGLang asks about a request's prefill server. The worker has its own handshake with each."""

    def get(self, address: str) -> Any:
        return SimpleNamespace(dp_size=1)


class Manager:
    # That release frees a failed transfer's pages by a timer. Ours fail only once nothing can write to them.
    enable_deferred_decode_kv_release = False
    supports_host_destination = False
    supports_role_switch = False
    deferred_bootstrap = None
    prefill_info_table = _AnySource()

    def __init__(self, args: Any, *_: Any) -> None:
        self.kv_args = args

    def submit_prefill_recompute(self, *_: Any) -> None:
        """For a retracted request, whose second `Receiver` fails before it comes to this."""


class Sender:
    def __init__(self, mgr: Manager, bootstrap_room: int, **_: Any) -> None:
        self.kv_mgr, self.bootstrap_room = mgr, bootstrap_room
        self._room = BRIDGE.rooms[bootstrap_room]
        self._slot = self._length = 0
        self._aborted = False
        self._next_send_wait_event: Any = None
        """SGLang sets it if a step in flight may still write the pages of the next `send`."""

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._slot = aux_index

    def pop_decode_prefix_len(self) -> int:
        return 0

    def send(self, kv_indices: Any, state_indices: Sequence[Any] | None, num_kv_tokens: int) -> None:
        if event := self._next_send_wait_event:
            self._next_send_wait_event = None
            event.synchronize()
        self._length += num_kv_tokens
        self._room.sent_all = self._length == self._room.length
        BRIDGE.report_computed(self._room, self._length, kv_indices, state_indices, self._slot)

    def poll(self) -> Any:
        if self._room.dropped:
            return KVPoll.Success if self._room.sent_all else KVPoll.Failed
        if self._room.sent_all:
            return KVPoll.Transferring
        return KVPoll.Failed if self._aborted else KVPoll.WaitingForInput

    def abort(self) -> None:
        self._aborted = True

    def failed_by_requested_abort(self) -> bool:
        return True

    def failure_exception(self) -> None:
        raise _Ended("the worker has ended it")

    def get_transfer_metric(self) -> Any:
        return KVTransferMetric()

    def clear(self) -> None:
        pass


class Receiver:
    require_staging = abort_notified = supports_host_destination = False
    conclude_state = None

    def __init__(self, mgr: Manager, bootstrap_room: int, **_: Any) -> None:
        self.kv_mgr = mgr
        self._room: Room | None = BRIDGE.rooms.get(bootstrap_room)
        self._reserved = False
        if self._room and self._room.committed:
            # SGLang has retracted it and cannot keep its pages. The router resumes it as any other.
            self._room.failure = "its pages were needed for other sequences"
            self._room = None

    def init(self, prefill_dp_rank: int) -> None:
        pass

    def send_metadata(self, kv_indices: Any, aux_index: int, state_indices: Sequence[Any], **_: Any) -> None:
        """SGLang calls this once the pages' last user has finished on the device."""
        if self._room:
            self._reserved = True
            BRIDGE.report_reserved(self._room, kv_indices, state_indices, aux_index)

    def poll(self) -> Any:
        if self._room is None or self._room.dropped:
            return KVPoll.Failed
        if self._room.committed:
            return KVPoll.Success
        return KVPoll.Transferring if self._reserved else KVPoll.WaitingForInput

    def abort(self) -> None:
        """Once the worker knows of the pages, reads may land there until it drops them."""
        if not self._reserved:
            self._room = None

    def failure_exception(self) -> None:
        raise _Ended("the worker has ended it")

    def clear(self) -> None:
        pass


def choose_class(original: Callable[[Any, Any], Any], transfer_backend: Any, class_type: Any) -> Any:
    """SGLang's fake back end stays, for the requests that have no other end."""
    ours = {KVClassType.MANAGER: Manager, KVClassType.SENDER: Sender, KVClassType.RECEIVER: Receiver}
    if transfer_backend is TransferBackend.FAKE or class_type not in ours:
        return original(transfer_backend, class_type)
    return ours[class_type]


def manager_of(scheduler: Any) -> Any:
    """None without a prefill pool."""
    queue = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    return queue and queue.kv_manager
