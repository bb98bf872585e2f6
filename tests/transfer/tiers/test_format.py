"""The folder `format-1` was written by the release that made the format. Never write it again."""

import shutil
import struct
from hashlib import sha256
from pathlib import Path

import pytest
from xxhash import xxh3_64_digest

from tests.support.tier_stores import (
    PLAIN,
    SLIDING,
    content,
    disk_store,
    faults,
    keys_of,
    load,
    record_files,
    save,
)

SAMPLE = Path(__file__).with_name("format-1")
SEQUENCES = {
    PLAIN: [keys_of((1, 4)), keys_of((1, 4), (2, 2)), keys_of((1, 2), (3, 1)), keys_of((1, 1), salt=b"salt")],
    SLIDING: [keys_of((1, 2), tokens=256), keys_of((1, 2), (2, 1), tokens=256)],
}


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "cache")
    for path in (folder, *folder.rglob("*")):  # A checkout's modes follow the umask.
        path.chmod(0o755)
    return folder


def test_the_folder_of_format_1_is_read_whole(folder):
    names, read = {path.name for path in record_files(folder)}, set()
    for shape, sequences in SEQUENCES.items():
        store = disk_store(folder, shape=shape)
        store.survey()
        for keys in sequences:
            found = store.find(keys)
            assert load(store, keys, found) == len(keys) // 16
            read |= {run.record.handle for run in [*found.runs, found.window] if run}
        assert store.epoch == 2 and not faults(store)
    assert read == names and len(names) == 8


def test_a_record_is_laid_out_as_the_docs_say(tmp_path):
    keys = keys_of((1, 2))
    save(disk_store(tmp_path), keys)
    (path,) = record_files(tmp_path)
    assert path.name == f"{sha256(b'plain').hexdigest()[:32]}-0-{keys[:16].hex()}.run"
    blocks = [content(keys, block, 1024) for block in range(2)]
    header = b"BATONPGS" + struct.pack("<IIQQ", 1, 2, 1024, 8) + keys + b"".join(map(xxh3_64_digest, blocks))
    header += bytes(40)
    assert path.read_bytes() == header + xxh3_64_digest(path.name.encode() + header) + b"".join(blocks)
