"""Decides whether two workers may exchange pages (guard 1), and by which transport."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Literal, NamedTuple

from transfer.protocol.messages import Terms
from transfer.protocol.settings import TransportChoice


class Versions(NamedTuple):
    oldest: int
    newest: int

    def __str__(self) -> str:
        return str(self.oldest) if self.oldest == self.newest else f"{self.oldest} to {self.newest}"


VERSIONS = Versions(1, 1)


class Mismatch(Exception):
    """Two peers cannot work together. The message names the difference."""


class Segment(NamedTuple):
    plane: str
    address: int
    width: int
    stride: int
    rows: int


@dataclass(frozen=True)
class NixlEndpoint:
    metadata: bytes
    place: str
    rdma: bool
    device: int | None
    segments: Sequence[Segment]


@dataclass(frozen=True)
class ShardInfo:
    id: str
    digest: str
    nixl: NixlEndpoint | None


@dataclass(frozen=True)
class Greeting:
    """protos/handoff.proto documents the fields."""

    incarnation: str
    fingerprint: Mapping[str, str]
    shards: Sequence[ShardInfo] = ()
    versions: Versions = VERSIONS

    @cached_property
    def fingerprint_hash(self) -> str:
        return hash_fields(self.fingerprint)


def hash_fields(fields: Mapping[str, str]) -> str:
    return blake2b(json.dumps(sorted(fields.items())).encode(), digest_size=12).hexdigest()


def common_version(**parties: Versions) -> int:
    """The highest version that all speak. The keywords name the parties in a refusal."""
    version = min(versions.newest for versions in parties.values())
    if version < max(versions.oldest for versions in parties.values()):
        spoken = ", ".join(f"the {party} speaks {versions}" for party, versions in parties.items())
        raise Mismatch(f"no common protocol version: {spoken}; upgrade the older one")
    return version


def agree(sink: Greeting, source: Greeting) -> Terms:
    """Both ends call this, so that neither relies on the other's check."""
    version = common_version(sink=sink.versions, source=source.versions)
    differences = [
        f"{field} is {here!r} on the sink and {there!r} on the source"
        for field in sorted({*sink.fingerprint, *source.fingerprint})
        if (here := sink.fingerprint.get(field)) != (there := source.fingerprint.get(field))
    ]
    if differences:
        raise Mismatch(f"{'; '.join(differences)}; give both workers the same model and settings")
    return Terms(version, source.incarnation, source.fingerprint_hash)


def choose_transport(
    choice: TransportChoice, sink: Greeting, source: Greeting
) -> tuple[Literal["nixl", "grpc"], str]:
    """The transport for a pair, and the reason for it."""
    if choice == "grpc":
        return "grpc", "as configured"
    pairs = [(a.nixl, b.nixl) for a, b in zip(sink.shards, source.shards, strict=True) if a.nixl and b.nixl]
    if len(pairs) < len(sink.shards):
        if choice == "nixl":
            raise Mismatch("the transport is set to nixl, but the source does not offer it")
        return "grpc", "NIXL is not available at both ends"
    if choice == "nixl":
        return "nixl", "as configured"
    if all(a.place == b.place for a, b in pairs):
        return "nixl", "same host"
    if all(a.rdma and b.rdma for a, b in pairs):
        return "nixl", "RDMA"
    # NIXL would use TCP, where a reader that dies can abort the source's process.
    return "grpc", "different hosts without RDMA"
