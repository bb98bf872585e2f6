"""Names weights by their bytes, for an engine that loads them in its own way."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest


def digest_files(files: Sequence[Path]) -> str:
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).digest()

    with ThreadPoolExecutor(8) as readers:
        return xxh3_128_hexdigest(b"".join(readers.map(digest, files)))
