"""Downloads by the hub's real client, from a hub on loopback."""

import re
import time

import pytest
from huggingface_hub import constants

from tests.support.hub import NAME, running_hub
from workers.checkpoint import hub as downloads
from workers.checkpoint.files import CheckpointError, locate


def files(weights):
    return {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": weights}


def weights_of(revision=None):
    return locate(NAME, revision, weights=True).weight_files[0].read_bytes()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0, 0, 0))
        hub.push(files(b"first"))
        yield hub


def test_a_download_shows_its_progress_without_a_terminal(hub, monkeypatch, capsys):
    weights, said = bytes(12_000_000), []
    hub.push(files(weights))
    reply = hub.RequestHandlerClass.reply

    def stall(handler, status, headers=None, body=b""):
        """Short of the end, until a line has shown what has come."""
        if body is not weights or handler.command != "GET":
            return reply(handler, status, headers, body)
        reply(handler, status, headers | {"Content-Length": len(body)}, body[:-1])
        deadline = time.monotonic() + 20
        while not any(f"Downloading {NAME}: 1" in each for each in said) and time.monotonic() < deadline:
            time.sleep(0.01)
            said.append(capsys.readouterr().err)
        handler.wfile.write(body[-1:])

    monkeypatch.setattr(hub.RequestHandlerClass, "reply", stall)
    monkeypatch.setattr(downloads, "PROGRESS_SECONDS", 0.05)
    assert weights_of() == weights
    assert re.search(rf"Downloading {NAME}: 1\d MB after \d+ s\n", "".join(said))


def test_a_revision_pins_the_model(hub):
    commit = hub.refs["main"]
    hub.push(files(b"tagged"), "v1.0")
    hub.push(files(b"newest"))
    assert [weights_of(each) for each in (None, "v1.0", commit)] == [b"newest", b"tagged", b"first"]
    assert locate(NAME, "v1.0", weights=False).commit == hub.refs["v1.0"]


def test_a_failed_download_is_tried_again(hub):
    hub.failures += [503, 500, 502, 408]
    assert weights_of() == b"first"


def test_the_attempts_end(hub):
    hub.failures += [503] * 6
    with pytest.raises(CheckpointError, match="the hub cannot be reached"):
        weights_of()
    assert len(hub.failures) == 1


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [(NAME, "v9", "has no revision v9"), ("other/model", None, "nor a model on the hub")],
)
def test_what_cannot_pass_is_not_tried_again(hub, caplog, name, revision, cause):
    with pytest.raises(CheckpointError, match=cause):
        locate(name, revision, weights=True)
    assert "trying again" not in caplog.text


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(CheckpointError, match="is a folder, which has no revisions"):
        locate(str(tmp_path), "main", weights=False)
