import threading

import pytest

from orchestrator.cluster import scaling
from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import DashboardError


async def test_scaling_gives_up_on_a_head_that_does_not_answer(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(scaling, "HEAD_SECONDS", 0.01)
    monkeypatch.setattr(scaling, "locate_dashboard", lambda: (answered.wait(2) or None, {}))
    with pytest.raises(DashboardError, match="head has not answered"):
        await scaling.make_scaler(Config(), "baton", {}, one_host=True).state()
    answered.set()
