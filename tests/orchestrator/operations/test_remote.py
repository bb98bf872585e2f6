from unittest.mock import Mock

import aiohttp
import pytest

from orchestrator.operations.remote import NoServer, call


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://127.0.0.1:1/v1/", " http://127.0.0.1:1/v1\r"])
def test_a_silent_server_is_named_with_the_cause(monkeypatch, url):
    monkeypatch.setattr(aiohttp, "request", Mock(side_effect=TimeoutError))
    with pytest.raises(NoServer, match=r"at http://127\.0\.0\.1:1 \(timed out\)"):
        call(url, None, "overview")
