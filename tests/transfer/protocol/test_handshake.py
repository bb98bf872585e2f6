import pytest

from transfer.protocol import wire
from transfer.protocol.handshake import (
    Greeting,
    Mismatch,
    NixlEndpoint,
    Segment,
    ShardInfo,
    Versions,
    agree,
    choose_transport,
)


def greeting(versions=(1, 1), place="here", rdma=False, nixl=True, **fingerprint):
    endpoint = NixlEndpoint(b"metadata", place, rdma, 0, [Segment("kv", 4096, 64, 128, 8)]) if nixl else None
    return Greeting("worker", fingerprint, [ShardInfo("rank", "xxh3-64", endpoint)], Versions(*versions))


@pytest.mark.parametrize(
    ("a", "b", "version"), [((1, 3), (2, 5), 3), ((1, 1), (1, 4), 1), ((2, 2), (2, 2), 2)]
)
def test_peers_agree_on_the_highest_version_that_both_speak(a, b, version):
    assert agree(greeting(a), greeting(b)).version == agree(greeting(b), greeting(a)).version == version


def test_a_version_mismatch_names_both():
    with pytest.raises(Mismatch, match="the sink speaks 1, the source speaks 2 to 3"):
        agree(greeting((1, 1)), greeting((2, 3)))


def test_a_field_that_only_one_side_has_is_a_mismatch():
    with pytest.raises(Mismatch, match="draft is None on the sink and 'mtp' on the source"):
        agree(greeting(dtype="bf16"), greeting(dtype="bf16", draft="mtp"))


@pytest.mark.parametrize(
    ("choice", "sink", "source", "expected"),
    [
        ("auto", {}, {}, "nixl"),
        ("auto", {}, {"place": "there"}, "grpc"),
        ("auto", {"rdma": True}, {"place": "there"}, "grpc"),
        ("auto", {"rdma": True}, {"place": "there", "rdma": True}, "nixl"),
        ("auto", {}, {"nixl": False}, "grpc"),
        ("grpc", {}, {}, "grpc"),
        ("nixl", {}, {"place": "there"}, "nixl"),
    ],
)
def test_transport_choice(choice, sink, source, expected):
    assert choose_transport(choice, greeting(**sink), greeting(**source))[0] == expected


def test_a_forced_transport_never_falls_back():
    with pytest.raises(Mismatch, match="set to nixl"):
        choose_transport("nixl", greeting(), greeting(nixl=False))


@pytest.mark.parametrize("nixl", [True, False])
def test_a_greeting_survives_the_wire(nixl):
    sent = greeting((1, 2), nixl=nixl, dtype="bf16")
    assert wire.decode_greeting(wire.encode_greeting(sent)) == sent
