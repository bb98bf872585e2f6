from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from orchestrator.tools.client.streaming import CHAT, Client, Target, Unusable, connect


async def test_a_connection_that_times_out_is_not_called_a_slow_answer():
    client = Client(Mock(request=Mock(side_effect=aiohttp.ConnectionTimeoutError)), Target("127.0.0.1:1"))
    assert (await client.ask(CHAT, {})).error == "no connection after 30 s"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (
            {"status": 308, "headers": {"Location": "https://127.0.0.1:1/v1"}},
            "HTTP 308: https://127.0.0.1:1/v1",
        ),
        ({"status": 404}, "HTTP 404: Not Found"),
        ({"text": "<html>"}, "the reply is not in OpenAI's format"),
    ],
)
async def test_what_came_in_place_of_the_models_is_named(reply, said):
    async def handle(request):
        return web.Response(**reply)

    async with RawTestServer(handle, host="127.0.0.1") as server:
        with pytest.raises(Unusable) as caught:
            async with connect(Target(f"127.0.0.1:{server.port}")):
                pass
    assert f"/v1/models gives no list ({said})" in str(caught.value)
