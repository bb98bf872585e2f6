"""A real worker answers only those who hold the cluster's credentials."""

import importlib
from contextlib import suppress
from dataclasses import replace

import grpc
import pytest

from tests.support.certificates import SERVER, write_tls
from tests.support.paths import ROOT
from tests.support.stack import stack
from tests.support.tiny_llama import write_tiny_llama
from transfer.rpc.credentials import Credentials, CredentialsError, load_tls
from workers.api.client import WorkerClient, WorkerUnreachable

TOKEN = "the-right-token"
METHODS = [
    f"/{service.full_name}/{method.name}"
    for proto in (ROOT / "protos").glob("*.proto")
    for service in importlib.import_module(f"protos.{proto.stem}_pb2").DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("model"))


async def code_of(channel, method, token):
    """One empty message is a call to a method of any shape."""
    call = channel.unary_stream(method)(b"", metadata=[] if token is None else [("baton-token", token)])
    with suppress(grpc.aio.AioRpcError):
        async for _ in call:
            pass
    return await call.code()


async def test_every_rpc_needs_the_token(model, caplog):
    assert {"/baton.worker.Worker/Session", "/baton.handoff.Handoff/Read"} < set(METHODS)
    async with (
        stack(model, Credentials(TOKEN), prefill=0) as baton,
        grpc.aio.insecure_channel(baton.decode.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        for method in METHODS:
            for token in (None, "", TOKEN[:-1], f"{TOKEN}n"):
                assert await code_of(channel, method, token) is grpc.StatusCode.UNAUTHENTICATED, method
            refusals = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED
            assert await code_of(channel, method, TOKEN) not in refusals, method
        with pytest.raises(WorkerUnreachable, match="same BATON_CLUSTER_TOKEN"):
            await status_of(baton.decode.address, Credentials("another"))
    assert caplog.text.count("refused a call") == 1
    assert TOKEN[:-1] not in caplog.text


async def status_of(address, credentials):
    client = WorkerClient(address, credentials)
    try:
        return await client.status()
    finally:
        await client.close()


async def test_pages_travel_over_mutual_tls_to_a_bare_address(model, tmp_path):
    ours, theirs = load_tls(write_tls(tmp_path / "ours")), load_tls(write_tls(tmp_path / "theirs"))
    async with stack(model, Credentials(TOKEN, ours)) as baton:
        reply = await baton.http.post("/v1/completions", json={"prompt": [5] * 40, "max_tokens": 2})
        assert reply.status_code == 200
        assert 'baton_handoff_seconds_count{role="decode"' in (await baton.http.get("/metrics")).text
        for outsider in (
            Credentials(TOKEN),
            Credentials("another", ours),
            Credentials(TOKEN, replace(theirs, authority=ours.authority)),
            Credentials(TOKEN, replace(ours, certificate=None, key=None)),
            Credentials(TOKEN, replace(ours, authority=theirs.authority)),
        ):
            with pytest.raises(WorkerUnreachable):
                await status_of(baton.prefill.address, outsider)


@pytest.mark.parametrize(
    ("options", "swapped", "message"),
    [
        ({"name": "other"}, None, "not valid for 'baton'"),
        ({"days": -1}, None, "expired"),
        ({"uses": [SERVER]}, None, "purpose"),
        ({}, "tls.key", "KEY_VALUES_MISMATCH"),
        ({}, "ca.crt", "signature"),
    ],
)
def test_files_that_cannot_work_are_named_at_the_start(tmp_path, options, swapped, message):
    folder = write_tls(tmp_path / "ours", **options)
    if swapped:
        write_tls(tmp_path / "theirs")
        (tmp_path / "theirs" / swapped).replace(tmp_path / "ours" / swapped)
    with pytest.raises(CredentialsError, match=message):
        load_tls(folder)
