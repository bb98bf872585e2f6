"""Translates the handoff's messages to and from protobuf."""

from array import array
from collections.abc import Iterable

from protos import handoff_pb2 as pb
from transfer.protocol.handshake import Greeting, NixlEndpoint, Segment, ShardInfo, Versions
from transfer.protocol.messages import (
    Abort,
    Cause,
    Commit,
    Confirm,
    LeaseId,
    Offer,
    Open,
    Terms,
    ToSink,
    ToSource,
)
from transfer.rpc.tracing import Origin


def encode_greeting(greeting: Greeting) -> pb.Greeting:
    return pb.Greeting(
        min_version=greeting.versions.oldest,
        max_version=greeting.versions.newest,
        incarnation=greeting.incarnation,
        fingerprint=greeting.fingerprint,
        shards=map(encode_shard, greeting.shards),
    )


def decode_greeting(wire: pb.Greeting) -> Greeting:
    versions = Versions(wire.min_version, wire.max_version)
    return Greeting(wire.incarnation, dict(wire.fingerprint), list(map(decode_shard, wire.shards)), versions)


def encode_shard(shard: ShardInfo) -> pb.Shard:
    if (nixl := shard.nixl) is None:
        return pb.Shard(id=shard.id, digest=shard.digest)
    segments = [pb.Segment(**segment._asdict()) for segment in nixl.segments]
    endpoint = pb.NixlEndpoint(
        metadata=nixl.metadata, place=nixl.place, rdma=nixl.rdma, device=nixl.device, segments=segments
    )
    return pb.Shard(id=shard.id, digest=shard.digest, nixl=endpoint)


def decode_shard(wire: pb.Shard) -> ShardInfo:
    if not wire.HasField("nixl"):
        return ShardInfo(wire.id, wire.digest, None)
    nixl = wire.nixl
    segments = [Segment(s.plane, s.address, s.width, s.stride, s.rows) for s in nixl.segments]
    device = nixl.device if nixl.HasField("device") else None
    return ShardInfo(
        wire.id, wire.digest, NixlEndpoint(nixl.metadata, nixl.place, nixl.rdma, device, segments)
    )


def encode_lease(lease: LeaseId) -> pb.LeaseId:
    return pb.LeaseId(sink=lease.sink, serial=lease.serial)


def decode_lease(wire: pb.LeaseId) -> LeaseId:
    return LeaseId(wire.sink, wire.serial)


def add_origin(wire: pb.Open | pb.FetchRequest, origin: Origin) -> None:
    wire.request_id, wire.traceparent, wire.tenant = origin


def encode_to_source(message: ToSource) -> pb.SinkMessage:
    # Long lists are filled in place, since a message that is passed to another is copied.
    wire = pb.SinkMessage()
    match message:
        case Open():
            request = pb.Open(
                lease=encode_lease(message.lease),
                terms=pb.Terms(**message.terms._asdict()),
                oldest_open=message.oldest_open,
                tokens=array("I", message.tokens).tobytes(),
                salt=message.salt,
                priority=message.priority,
                next_token=message.next_token,
                sampling=message.sampling,
            )
            wire.open.CopyFrom(request)
            for plane, indexes in message.wanted.items():
                wire.open.wanted[plane].values.extend(indexes)
        case Commit():
            wire.commit.SetInParent()
            for generations in message.generations:
                wire.commit.generations.add(values=generations)
        case Abort():
            wire.abort.CopyFrom(_encode_abort(message))
    return wire


def decode_open(wire: pb.Open) -> Open:
    terms = Terms(wire.terms.version, wire.terms.source, wire.terms.fingerprint)
    # A protobuf map has another order in each process, and offers follow this one.
    wanted = {plane: wire.wanted[plane].values[:] for plane in sorted(wire.wanted)}
    return Open(
        decode_lease(wire.lease),
        terms,
        wire.oldest_open,
        array("I", wire.tokens),
        wire.salt,
        wanted,
        wire.priority,
        wire.tenant,
        wire.next_token if wire.HasField("next_token") else None,
        wire.sampling,
    )


def decode_to_source(lease: LeaseId, wire: pb.SinkMessage) -> Commit | Abort | None:
    """A message that follows the Open; None for a heartbeat."""
    if wire.HasField("commit"):
        return Commit(lease, [numbers.values[:] for numbers in wire.commit.generations])
    return _decode_abort(lease, wire.abort) if wire.HasField("abort") else None


def encode_to_sink(messages: Iterable[ToSink]) -> pb.SourceMessage:
    wire = pb.SourceMessage()
    for message in messages:
        match message:
            case Offer(_, number, plane, indexes, pages, generations, digests):
                wire.offers.add(
                    number=number,
                    plane=plane,
                    indexes=indexes,
                    pages=pages,
                    generations=generations,
                    digests=digests,
                )
            case Confirm():
                wire.confirm.CopyFrom(pb.Confirm(cached_tokens=message.cached_tokens))
                break
            case Abort():
                wire.abort.CopyFrom(_encode_abort(message))
                break
    return wire


def decode_to_sink(lease: LeaseId, wire: pb.SourceMessage) -> list[ToSink]:
    messages: list[ToSink] = [
        Offer(lease, o.number, o.plane, o.indexes[:], o.pages[:], o.generations[:], o.digests[:])
        for o in wire.offers
    ]
    if wire.HasField("confirm"):
        messages.append(Confirm(lease, wire.confirm.cached_tokens))
    elif wire.HasField("abort"):
        messages.append(_decode_abort(lease, wire.abort))
    return messages


def _encode_abort(abort: Abort) -> pb.Abort:
    return pb.Abort(cause=abort.cause, detail=abort.detail)


def _decode_abort(lease: LeaseId, wire: pb.Abort) -> Abort:
    return Abort(lease, Cause(wire.cause) if wire.cause in set(Cause) else Cause.FAILED, wire.detail)
