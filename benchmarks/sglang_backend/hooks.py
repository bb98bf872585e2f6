"""An SGLang plug-in that runs its NIXL back end on a CPU, and injects faults into that or into Baton's.

Each fault strikes in the process that moves the bytes, as it is about to post the transfer: SGLang's prefill
scheduler, which writes, or Baton's decode scheduler, which reads. A file in a folder orders one fault.
"""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

BACK_END, ORDERS = "BENCHMARK_BACK_END", "BENCHMARK_ORDERS"
"""Variables: `sglang` or `baton`, and the folder, if there are to be faults."""
DAMAGE, HOLD = "damage", "hold"
HELD, RECEIVER = "held", "receiver"
"""Files with a process id: of the one that waits until its file is removed, and of the last to receive."""
TARGETS = "targets"
"""A file with a line for each transfer: the decode worker's pages that it writes."""
_BYTE, _BITS = 3, 0x7F
"""Most of the exponent of the first float in the first page of the first layer's keys."""
_IDLE_MICROSECONDS = 1_000_000
_NIXL = "sglang.srt.disaggregation.nixl.conn"


def register() -> None:
    if os.environ[BACK_END] == "sglang":
        _run_on_a_cpu()
    if ORDERS in os.environ:
        (_strike_sglang if os.environ[BACK_END] == "sglang" else _strike_baton)(Path(os.environ[ORDERS]))


def _around(target: str, hook: Callable[..., Any]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, hook, HookType.AROUND)


def _run_on_a_cpu() -> None:
    from nixl import _bindings

    _around(f"{_NIXL}._buffer_devices", lambda devices, **given: dict.fromkeys(devices(**given), -1))
    agent = _bindings.nixlAgent

    # NIXL's threads spin by default, which on few cores would slow the model. Baton's wait as these do.
    def quiet_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _IDLE_MICROSECONDS
        return agent(name, config)

    _bindings.nixlAgent = quiet_agent


def _takes(order: Path) -> bool:
    with suppress(FileNotFoundError):
        order.unlink()
        return True
    return False


def _wait_if_ordered(orders: Path, targets: Sequence[int]) -> None:
    with (orders / TARGETS).open("a") as file:
        print(*targets, file=file)
    if _takes(orders / HOLD):
        _sign(orders / HELD)
        while (orders / HELD).exists():
            time.sleep(0.005)


def _sign(path: Path) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.rename(path)


def _strike_sglang(orders: Path) -> None:
    def send(send_kvcache: Callable[..., Any], manager: Any, peer: str, pages: Any, into: Any) -> Any:
        _wait_if_ordered(orders, into)
        if not _takes(orders / DAMAGE):
            return send_kvcache(manager, peer, pages, into)
        # The source is wrong only while it is being sent.
        buffers = manager.kv_args
        page = buffers.kv_data_ptrs[0] + int(pages[0]) * buffers.kv_item_lens[0]
        byte = ctypes.c_uint8.from_address(page + _BYTE)
        byte.value ^= _BITS
        handles = send_kvcache(manager, peer, pages, into)
        manager._await_handles(handles, failure_seen=False)
        byte.value ^= _BITS
        return handles

    def receive(init: Callable[..., None], *arguments: Any, **named: Any) -> None:
        _sign(orders / RECEIVER)
        init(*arguments, **named)

    _around(f"{_NIXL}.NixlKVManager.send_kvcache", send)
    _around("sglang.srt.disaggregation.common.conn.CommonKVReceiver.__init__", receive)


def _strike_baton(orders: Path) -> None:
    async def read(
        original: Callable[..., Any], shard: Any, peer: str, plane: str, theirs: Any, ours: Sequence[int]
    ) -> None:
        if plane != next(iter(shard._store.segments)):
            return await original(shard, peer, plane, theirs, ours)  # type: ignore[no-any-return]
        _sign(orders / RECEIVER)
        await asyncio.to_thread(_wait_if_ordered, orders, ours)
        await original(shard, peer, plane, theirs, ours)
        if _takes(orders / DAMAGE):
            data = bytearray(await shard.gather(plane, ours[:1]))
            data[_BYTE] ^= _BITS
            await shard.scatter(plane, ours[:1], bytes(data))

    _around("transfer.transports.shard.LocalShard.read", read)
