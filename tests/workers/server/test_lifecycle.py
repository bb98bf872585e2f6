import asyncio
from unittest.mock import Mock

import pytest

from workers.api.request import Finish, Output, Request
from workers.server.lifecycle import RequestHandler


async def test_a_moved_request_is_kept_until_it_is_cancelled_and_cannot_move_again():
    engine, heard = Mock(uncached=lambda request: 0), []
    handler = RequestHandler(engine, handoffs=None, min_handoff_tokens=1)
    handler.start(Request("r", [1], 5), [], heard.append)
    handler.move("r")
    assert (handler.pulling, heard) == (1, [])
    await asyncio.sleep(0)
    handler.move("r")
    handler.deliver([Output("r", None, Finish.MOVED)])
    handler.move("r")
    engine.set_aside.assert_called_once_with("r")
    assert (len(handler), handler.pulling, [output.finish for output in heard]) == (1, 0, [Finish.MOVED])
    with pytest.raises(RuntimeError, match="cannot go from"):
        handler.deliver([Output("r", None, Finish.MOVED)])
    handler.cancel("r")
    assert len(handler) == 0
