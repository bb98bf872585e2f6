"""A record's file in format 1: its name and its header, as in docs/understand/cache-format.md.

Every later release must read these, so a change here needs a new version.
"""

import os
import re
import struct
from hashlib import sha256

from xxhash import xxh3_64_digest

from transfer.tiers.store import KEY_BYTES, Address, Record

VERSION = 1
NAME = re.compile(r"([0-9a-f]{32})-(0|[1-9][0-9]{0,9})-([0-9a-f]{32})\.(run|window)")

_MAGIC = b"BATONPGS"
_FIELDS = struct.Struct("<8sIIQQ")
"""The magic, the version, the number of blocks, and the bytes of one block and of its digests."""
_CHECKSUM_BYTES = 8
_ALIGNMENT = 64


class DamagedError(Exception):
    """Its text goes on from the file's name."""


def namespace(fingerprint: str) -> str:
    return sha256(fingerprint.encode()).hexdigest()[:32]


def file_name(namespace: str, address: Address) -> str:
    return f"{namespace}-{address.start}-{address.key.hex()}.{'window' if address.is_window else 'run'}"


def address_of(name: str) -> Address:
    _, start, key, kind = re.split("[-.]", name)
    return Address(int(start), bytes.fromhex(key), kind == "window")


def header(name: str, record: Record) -> bytes:
    """The checksum covers the name too, which binds the digests to the fingerprint and the prefix."""
    each = len(record.digests) // record.blocks
    fields = _FIELDS.pack(_MAGIC, VERSION, record.blocks, record.block_bytes, each)
    body = (fields + record.keys + record.digests).ljust(header_bytes(record) - _CHECKSUM_BYTES, b"\0")
    return body + xxh3_64_digest(name.encode() + body)


def header_bytes(record: Record) -> int:
    return _padded(len(record.keys) + len(record.digests))


def read_header(file: int, name: str, size: int) -> Record:
    """Of an open file of `size` bytes. Raises `DamagedError` or `OSError`."""
    if len(fields := os.pread(file, _FIELDS.size, 0)) < _FIELDS.size:
        raise DamagedError("is cut short")
    magic, version, blocks, block_bytes, each = _FIELDS.unpack(fields)
    if (magic, version) != (_MAGIC, VERSION) or not blocks:
        raise DamagedError("has a damaged header")
    length = _padded(blocks * (KEY_BYTES + each))
    if size != (whole := length + blocks * block_bytes):
        raise DamagedError(f"has {size} bytes, but its header says {whole}")
    data = os.pread(file, length, 0)
    if xxh3_64_digest(name.encode() + data[:-_CHECKSUM_BYTES]) != data[-_CHECKSUM_BYTES:]:
        raise DamagedError("has a damaged header, or that of another file")
    middle = _FIELDS.size + blocks * KEY_BYTES
    keys, digests = data[_FIELDS.size : middle], data[middle : middle + blocks * each]
    return Record(address_of(name), keys, digests, block_bytes, name)


def _padded(size: int) -> int:
    return -(-(_FIELDS.size + size + _CHECKSUM_BYTES) // _ALIGNMENT) * _ALIGNMENT
