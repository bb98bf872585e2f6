"""Sequences of made-up pages, saved to and loaded from a tier's store as a worker would."""

from hashlib import shake_128

import numpy as np
from xxhash import xxh3_64_digest

from transfer.pages.prefix import Prefix
from transfer.tiers.disk import DiskStore
from transfer.tiers.store import KEY_BYTES, BlockShape
from workers.permissions import exposure

PLAIN = BlockShape("plain", 16, 1024, slides=False)
SLIDING = BlockShape("sliding", 256, 1024, slides=True)
WINDOW_BYTES = 700


def disk_store(folder, limit=2**20, shape=PLAIN):
    return DiskStore(shape, limit, folder, exposure)


def keys_of(*parts, tokens=16, salt=b""):
    """Each part is a token and a number of blocks that are full of it."""
    prefix = Prefix([token for token, blocks in parts for _ in range(blocks * tokens)], salt)
    return b"".join(prefix.hash(end) for end in range(tokens, len(prefix) + 1, tokens))


def content(keys, block, size):
    return shake_128(keys[block * KEY_BYTES : (block + 1) * KEY_BYTES]).digest(size)


def save(store, keys, found=None):
    """Whether all was written."""
    found = found or store.find(keys)
    for blocks in found.lacking:
        pages = [content(keys, block, store.shape.nbytes) for block in blocks]
        data = np.frombuffer(b"".join(pages), np.uint8)
        if not store.write(found, blocks, b"".join(map(xxh3_64_digest, pages)), data):
            return False
    window = content(keys, len(keys) // KEY_BYTES - 1, WINDOW_BYTES)
    return not found.lacks_window or store.write_window(
        found, xxh3_64_digest(window), np.frombuffer(window, np.uint8)
    )


def load(store, keys, found=None):
    """How many blocks could be loaded. Whatever passes its digests must be right."""
    found = found or store.find(keys)
    for run in [*found.runs, *filter(None, [found.window])]:
        size, is_window = run.record.block_bytes, run.record.address.is_window
        pages = [np.empty(size, np.uint8) for _ in run.blocks]
        if (digests := store.read(run, run.blocks, pages)) is None:
            return 0
        if digests != b"".join(map(xxh3_64_digest, pages)):
            store.reject(run)
            return 0
        assert list(map(bytes, pages)) == [content(keys, block - is_window, size) for block in run.blocks]
    return found.resumable


def record_files(folder):
    """By their place in a sequence."""
    return sorted(folder.glob("baton-pages-1/records/*-*-*"), key=lambda path: int(path.name.split("-")[1]))


def faults(store):
    return dict(+store.counters.faults)
