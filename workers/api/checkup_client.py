"""A router's side of a checkup. Imports no torch."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from protos import checkup_pb2 as pb
from protos.checkup_pb2_grpc import CheckupStub
from transfer.rpc.channels import describe, dial
from transfer.rpc.credentials import Credentials
from workers.api.client import WorkerUnreachable

_SECONDS_A_PAIR = 60.0


async def ask_for_checkup(
    address: str, credentials: Credentials, sources: Mapping[str, str]
) -> dict[str, Any]:
    """The worker's report, with the field names of protos/checkup.proto."""
    channel, stub = dial(CheckupStub, address, credentials)
    try:
        report = await stub.Examine(
            pb.Sources(addresses=sources), timeout=_SECONDS_A_PAIR * (1 + len(sources))
        )
    except grpc.aio.AioRpcError as error:
        raise WorkerUnreachable(describe(error)) from None
    finally:
        await channel.close()
    return MessageToDict(report, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
