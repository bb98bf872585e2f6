"""Fences and digests of a page store, for callers on an event loop."""

import asyncio
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from transfer.pages.seals import Digests
from transfer.pages.store import PageStore


def use_device(device: torch.device) -> None:
    """First thing on a thread. It starts on GPU 0, where its first CUDA call would make a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class LocalDigester:
    """For a page store in this process. Blocking work runs on threads."""

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._fences = ThreadPoolExecutor(1, "baton-fence", use_device, (store.device,))
        self._work = ThreadPoolExecutor(1, "baton-pages", use_device, (store.device,))

    def fence(self) -> Awaitable[None]:
        return asyncio.wrap_future(self._fences.submit(self._store.fence()))

    def digests(self, plane: str, pages: Sequence[int]) -> Awaitable[Digests]:
        return asyncio.wrap_future(self._work.submit(self._store.digests, plane, pages))

    def close(self) -> None:
        self._fences.shutdown(wait=False)
        self._work.shutdown(wait=False)
