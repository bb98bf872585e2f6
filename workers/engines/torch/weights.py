"""A checkpoint's tensors, read one at a time."""

import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128, xxh3_128_digest

from workers.checkpoint.files import Checkpoint, CheckpointError

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
# A mapped file stays resident beside the packed weights, so the mappings are dropped this often.
# Not after every tensor: opening a file parses its whole header, and experts come by the thousand.
_MAPPED_BYTES = 2**26


class Weights(Mapping[str, torch.Tensor]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files: dict[str, Path] = {}
        self._digests: dict[str, bytes] = {}
        self._readers: dict[Path, safe_open] = {}
        self._mapped = self._read_elements = 0
        self._reported_at = time.monotonic()
        self.elements = self.narrow_elements = 0
        """All numbers, and those that are saved in 16 bits."""
        for file in checkpoint.weight_files:
            try:
                with safe_open(file, "pt") as reader:
                    for name in reader.offset_keys():
                        self._files[name] = file
                        stored = reader.get_slice(name)
                        self.elements += (count := torch.Size(stored.get_shape()).numel())
                        self.narrow_elements += count * (stored.get_dtype() in ("BF16", "F16"))
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"cannot read {file} ({error}); download or save it again") from error

    def __getitem__(self, name: str) -> torch.Tensor:
        if (file := self._files[name]) not in self._readers:
            self._readers[file] = safe_open(file, "pt")
        tensor: torch.Tensor = self._readers[file].get_tensor(name).clone()
        self._mapped += tensor.nbytes
        if self._mapped >= _MAPPED_BYTES:
            self._readers, self._mapped = {}, 0
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise CheckpointError(
                f"the torch engine does not run quantised weights ({name}); use --engine vllm"
            )
        self._read_elements += tensor.numel() * (name not in self._digests)
        if (now := time.monotonic()) - self._reported_at >= PROGRESS_SECONDS:
            self._reported_at = now
            log.info("Loaded %d%% of the weights", 100 * self._read_elements // self.elements)
        self._digests[name] = xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def digest(self) -> str:
        """Covers every byte that was read, however the tensors are sharded."""
        return xxh3_128(
            b"".join(name.encode() + self._digests[name] for name in sorted(self._digests))
        ).hexdigest()
