import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from tests.support.waiting import until
from transfer.handoff.peer import HandoffFailed
from transfer.protocol.messages import Cause
from workers.api.request import Finish, Output, Request
from workers.server.lifecycle import RequestHandler


async def test_a_moved_request_is_kept_until_it_is_cancelled_and_cannot_move_again():
    engine, heard = Mock(needs_handoff=False, uncached=lambda request: 0), []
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


@pytest.mark.parametrize(
    ("sources", "results", "tried", "error"),
    [
        ("ab", [Cause.UNREACHABLE, "pages"], "ab", None),
        ("ab", [Cause.DAMAGED, Cause.DAMAGED, "pages"], "aab", None),
        ("ab", [Cause.SILENT, Cause.BUSY], "ab", "its handoffs ended as silent, busy"),
        ("", [], "", "no prefill worker was named"),
    ],
)
async def test_an_engine_that_needs_a_handoff_never_gets_a_bare_prompt(sources, results, tried, error):
    engine, heard, request = Mock(needs_handoff=True, uncached=lambda request: 1), [], Request("r", [1], 5)
    pages = Mock(compute_seconds=0.0)
    pull = AsyncMock(side_effect=[pages if each == "pages" else HandoffFailed(each, "") for each in results])
    handler = RequestHandler(engine, Mock(pull=pull), min_handoff_tokens=128)
    handler.start(request, list(sources), heard.append)
    await until(lambda: not handler.pulling)
    assert "".join(call.args[0] for call in pull.call_args_list) == tried
    assert [call.args for call in engine.add.call_args_list] == ([] if error else [(request, pages)])
    assert [(each.finish, error in each.error) for each in heard] == ([(Finish.ERROR, True)] if error else [])
