"""On a real Ray: a module in a folder that other users can write never runs."""

import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import Baton
from tests.support.tiny_llama import write_tiny_llama
from tests.support.waiting import wait_for


@pytest.fixture
def shared():
    """A folder like /tmp. Its name is short, since it will hold Ray's sockets."""
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as name:
        Path(name).chmod(0o1777)
        yield Path(name)


def open_to_others(folder):
    """The folders from `folder` down that any user can both reach and write."""
    mode = folder.lstat().st_mode
    if stat.S_ISDIR(mode) and mode & stat.S_IXOTH:
        if mode & stat.S_IWOTH:
            yield folder
        for child in folder.iterdir():
            yield from open_to_others(child)


@pytest.mark.parametrize("embedded", [True, False], ids=["embedded", "joined"])
def test_no_worker_imports_from_a_shared_folder(embedded, shared, tmp_path):
    ran = tmp_path / "ran"
    options = {"prefill": 0, "cache_tokens": 256, "cwd": shared, "env": {"TMPDIR": str(shared)}}
    baton = Baton(write_tiny_llama(tmp_path), embedded=embedded, **options)
    try:
        baton.wait_for_line("Starting Ray" if embedded else "Joining Ray")
        if embedded:
            wait_for(lambda: list(shared.glob("baton-*/**/runtime_resources")), "Ray's session folder")
        # Private folders too: on another node, or once the driver has gone, anyone can make one of that name.
        for folder in [shared, *filter(Path.is_dir, shared.rglob("*"))]:
            (folder / "safetensors.py").write_text(f"open({str(ran)!r}, 'w').write(__file__)")
        wait_for(lambda: ran.exists() or "Baton is ready" in baton.log(), baton.log, 300)
        assert not ran.exists(), ran.read_text()
        assert list(open_to_others(shared)) == [shared]
    finally:
        baton.stop()
