"""The bytes of the pages, on a CPU or a GPU, and the fences that order access to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch

from transfer.pages import digest, host_memory
from transfer.pages.layout import Layout


class PageStore:
    """Each plane as one or more *segments*: uint8 views `[pages, bytes]`, whose rows may lie at any stride.

    A page is its row in every segment, in order. Work for handoffs runs on a CUDA stream of its own.
    """

    def __init__(self, layout: Layout, segments: Mapping[str, Sequence[torch.Tensor]]) -> None:
        self.layout = layout
        self.segments = {plane.name: tuple(segments[plane.name]) for plane in layout.planes}
        for plane in layout.planes:
            views = self.segments[plane.name]
            if any(view.dtype != torch.uint8 or view.dim() != 2 or view.stride(1) != 1 for view in views):
                raise ValueError(f"the segments of plane {plane.name} must be uint8 [pages, bytes] views")
            if (width := sum(view.shape[1] for view in views)) != plane.page_bytes:
                raise ValueError(f"plane {plane.name} has pages of {plane.page_bytes} bytes, not {width}")
        self.device = self.segments[layout.planes[0].name][0].device
        self._on_cuda = self.device.type == "cuda"
        self._compute_stream = torch.cuda.current_stream(self.device) if self._on_cuda else None
        self._handoff_stream = torch.cuda.Stream(self.device) if self._on_cuda else None

    @classmethod
    def allocate(cls, layout: Layout, sizes: Mapping[str, int], device: torch.device) -> "PageStore":
        """Zeroed planes of one segment each, so that a page, with all its layers, moves in one piece."""
        return cls(layout, {p.name: [_zeros(sizes[p.name], p.page_bytes, device)] for p in layout.planes})

    @property
    def digest_name(self) -> str:
        return digest.DEVICE_DIGEST if self._on_cuda else digest.HOST_DIGEST

    def fence(self) -> Callable[[], None]:
        """Mark the work that the engine has queued so far; the result blocks until that work has ended.

        The engine's stream is the one that was current when the store was made. On a CPU nothing is queued.
        """
        if self._compute_stream is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(self._compute_stream)
        return event.synchronize

    def digests(self, plane: str, pages: Sequence[int]) -> npt.NDArray[np.uint64]:
        """One digest for each page's content. Blocks; fence first."""
        with self._handoff_work():
            take = digest.on_device if self._on_cuda else digest.on_host
            return take(self.segments[plane], pages)

    def gather(self, plane: str, pages: Sequence[int]) -> bytes:
        """The pages' bytes, one page after another. Blocks."""
        with self._handoff_work():
            rows = torch.tensor(pages, device=self.device)
            parts = [view.index_select(0, rows) for view in self.segments[plane]]
            return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).cpu().numpy().tobytes()

    def scatter(self, plane: str, pages: Sequence[int], data: bytes) -> None:
        """The inverse of `gather`. Blocks until the bytes have landed."""
        views = self.segments[plane]
        with self._handoff_work():
            rows = torch.tensor(pages, device=self.device)
            block = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)
            block = block.view(len(pages), self.layout[plane].page_bytes)
            for view, part in zip(views, block.split([view.shape[1] for view in views], dim=1), strict=True):
                view.index_copy_(0, rows, part)

    def copy_out(self, plane: str, pages: Sequence[int], into: npt.NDArray[np.uint8]) -> None:
        """As `gather`, into an array that is there. Blocks."""
        with self._handoff_work():
            if self._on_cuda:
                rows = torch.tensor(pages, device=self.device)
                block = torch.cat([view.index_select(0, rows) for view in self.segments[plane]], dim=1)
                torch.from_numpy(into).copy_(block.flatten())
            else:
                np.concatenate([view for page in self.memory(plane, pages) for view in page], out=into)

    def copy_in(self, plane: str, pages: Sequence[int], data: npt.NDArray[np.uint8]) -> None:
        """The inverse of `copy_out`. Blocks until the bytes have landed."""
        views = self.segments[plane]
        with self._handoff_work():
            block = torch.from_numpy(data).to(self.device).view(len(pages), -1)
            rows = torch.tensor(pages, device=self.device)
            for view, part in zip(views, block.split([view.shape[1] for view in views], dim=1), strict=True):
                if self._on_cuda:
                    view.index_copy_(0, rows, part)
                else:  # torch would copy byte by byte
                    view.numpy()[rows.numpy()] = part.numpy()

    def memory(self, plane: str, pages: Sequence[int]) -> list[list[npt.NDArray[np.uint8]]]:
        """On a CPU: each page's own bytes, as a view for each segment."""
        segments = [segment.numpy() for segment in self.segments[plane]]
        return [[segment[page] for segment in segments] for page in pages]

    @contextmanager
    def _handoff_work(self) -> Iterator[None]:
        # The engine may have made its tensors in inference mode, outside which they cannot be written.
        with torch.inference_mode():
            if self._handoff_stream is None:
                yield
                return
            with torch.cuda.stream(self._handoff_stream):
                try:
                    yield
                finally:
                    self._handoff_stream.synchronize()


def _zeros(pages: int, page_bytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.zeros(pages, page_bytes, dtype=torch.uint8, device=device)
    return host_memory.zeros(pages * page_bytes).view(pages, page_bytes)
