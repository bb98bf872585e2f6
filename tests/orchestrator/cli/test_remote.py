from unittest.mock import AsyncMock, MagicMock, Mock

import aiohttp
import pytest
import typer

from orchestrator.cli.remote import NoServer, call


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://127.0.0.1:1/v1/", " http://127.0.0.1:1/v1\r"])
def test_a_silent_server_is_named_with_the_cause(monkeypatch, url):
    monkeypatch.setattr(aiohttp, "request", Mock(side_effect=TimeoutError))
    with pytest.raises(NoServer, match=r"at http://127\.0\.0\.1:1 \(timed out\)"):
        call(url, None, "overview")


def test_a_refusal_is_shown_as_text(monkeypatch, capsys):
    request = MagicMock()
    refusal = {"error": {"message": "no\x1b]0;title\x07"}}
    request.return_value.__aenter__.return_value = Mock(status=400, json=AsyncMock(return_value=refusal))
    monkeypatch.setattr(aiohttp, "request", request)
    with pytest.raises(typer.Exit):
        call("127.0.0.1:1", None, "overview")
    assert capsys.readouterr().err == "baton: no\\x1b]0;title\\x07\n"
