"""A folder that is shared, outlasts its workers, and suffers faults."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support.paths import ROOT
from tests.support.tier_stores import PLAIN, SLIDING, disk_store, faults, keys_of, load, record_files, save
from transfer.tiers import folder as folders
from transfer.tiers.space import charge

KEYS = keys_of((1, 100))


@pytest.fixture(autouse=True)
def outside_kubernetes(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def store(tmp_path):
    store = disk_store(tmp_path)
    assert save(store, KEYS)
    return store


def on_disk(folder):
    return sum(charge(path.stat().st_size) for path in record_files(folder))


def snapshot(folder):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")
    }


def test_a_successor_finds_the_pages_and_another_fingerprint_does_not(store, tmp_path):
    store.close()
    assert load(disk_store(tmp_path), KEYS) == 100
    assert load(disk_store(tmp_path, shape=replace(PLAIN, fingerprint="other")), KEYS) == 0


def test_opening_reads_no_record_and_does_not_list_them(store, tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(names := listdir(path)) or names)
    assert disk_store(tmp_path).used == on_disk(tmp_path)
    assert set(listed) == {"baton-pages-1", "records", "usage"}


def test_one_limit_holds_for_all_models_and_other_files_stay(store, tmp_path):
    foreign = [tmp_path / "notes", tmp_path / "baton-pages-1/notes", tmp_path / "baton-pages-1/records/a.run"]
    for path in foreign:
        path.write_text("mine")
        os.utime(path, (1, 1))
    others = [disk_store(tmp_path, shape=replace(PLAIN, fingerprint=name)) for name in "ab"]
    for token in range(30):
        assert save(others[token % 2], keys_of((token, 100)))
        assert others[token % 2].used == on_disk(tmp_path) <= 2**20
    assert load(store, KEYS) == 0 and load(others[0], keys_of((28, 100))) == 100
    assert [path.read_text() for path in foreign] == ["mine"] * 3


def test_a_lower_limit_trims_the_folder_without_a_write(store, tmp_path):
    disk_store(tmp_path, 80_000).survey()
    assert on_disk(tmp_path) <= 80_000 and load(store, KEYS) == 64


def test_files_from_the_future_do_not_block_the_cache(store, tmp_path):
    for path in record_files(tmp_path):
        os.utime(path, (2**32, 2**32))
    assert save(disk_store(tmp_path, 150_000), keys_of((2, 60)))


def test_all_is_private_whatever_the_umask_and_holds_no_token_or_salt(tmp_path):
    before, token, salt = os.umask(0), 0x1ABCD, b"a salt of the test"
    try:
        store = disk_store(tmp_path / "new" / "cache")
        assert save(store, keys_of((token, 10), salt=salt))
        store.raise_epoch(1)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
    data = record_files(tmp_path / "new" / "cache")[0].read_bytes()
    assert token.to_bytes(4, "little") not in data and salt not in data


def test_the_epoch_outlasts_a_restart_and_a_deleted_folder(store, tmp_path):
    store.raise_epoch(2), store.raise_epoch(3), disk_store(tmp_path).raise_epoch(1)
    assert disk_store(tmp_path).epoch == 3 and len(list(tmp_path.glob("*/epoch-*"))) == 1
    shutil.rmtree(tmp_path)
    save(store, KEYS)
    assert disk_store(tmp_path).epoch == 3


def test_no_flipped_bit_and_no_cut_goes_unseen(tmp_path):
    store, keys = disk_store(tmp_path, shape=replace(SLIDING, nbytes=8)), keys_of((1, 2))
    save(store, keys)
    for path in record_files(tmp_path):
        whole = path.read_bytes()
        places = range(min(len(whole), 144))
        flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in places]
        for data in [*flipped, *(whole[:at] for at in places[::7]), whole[:-1], whole + b"\0"]:
            path.write_bytes(data)
            before = store.counters.faults["damaged"]
            assert load(store, keys) == 0 and not path.exists()
            assert store.counters.faults["damaged"] == before + 1
        path.write_bytes(whole)
    assert load(store, keys) == 2


@pytest.mark.parametrize("other", ["prompt", "salt", "fingerprint"])
def test_a_file_in_the_place_of_another_is_not_used(tmp_path, caplog, other):
    store, keys = disk_store(tmp_path), keys_of((1, 10))
    save(store, keys)
    (ours,) = record_files(tmp_path)
    writer = disk_store(tmp_path, shape=replace(PLAIN, fingerprint="b")) if other == "fingerprint" else store
    save(writer, keys_of((1 + (other == "prompt"), 10), salt=b"s" * (other == "salt")))
    (theirs,) = set(record_files(tmp_path)) - {ours}
    theirs.replace(ours)
    assert store.find(keys).resumable == 0 and faults(store) == {"damaged": 1}
    (line,) = caplog.messages
    assert ours.name in line and "another file" in line


@pytest.mark.parametrize("change", ["cut", "evicted", "replaced"])
def test_a_file_that_changes_after_its_lookup_is_a_miss_and_only_damage_is_a_fault(store, tmp_path, change):
    found, head = store.find(KEYS), record_files(tmp_path)[0]
    os.truncate(head, 5000) if change == "cut" else head.unlink()
    if change == "replaced":
        save(store, keys_of((1, 3)))
    assert load(store, KEYS, found) == 0
    assert faults(store) == ({"damaged": 1} if change == "cut" else {})
    assert head.exists() == (change == "replaced")


def test_one_computed_prompt_heals_all_of_its_files(store, tmp_path, caplog):
    for path in record_files(tmp_path):
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert load(store, KEYS) == 0 and save(store, KEYS) and load(store, KEYS) == 100
    assert len(caplog.messages) == 1 and store.used == on_disk(tmp_path)


@pytest.mark.parametrize("data", [b"", bytes(16), None])
def test_a_damaged_count_loses_no_page(store, tmp_path, caplog, data):
    usage = tmp_path / "baton-pages-1" / "usage"
    usage.unlink() if data is None else usage.write_bytes(data)
    assert save(store, keys_of((2, 100))) and load(store, KEYS) == 100
    assert store.used == on_disk(tmp_path) and faults(store) == {"damaged": 1} and len(caplog.messages) == 1


@pytest.mark.parametrize("deleted", ["", "baton-pages-1", "baton-pages-1/records"])
def test_a_deleted_folder_is_a_miss_and_is_made_again(store, tmp_path, caplog, deleted):
    found = store.find(KEYS)
    shutil.rmtree(tmp_path / deleted)
    assert load(store, KEYS, found) == load(store, KEYS) == 0
    store.survey()
    assert not (tmp_path / deleted).exists() and store.used == 0
    assert save(store, KEYS) and load(store, KEYS) == 100 and store.used == on_disk(tmp_path)
    assert faults(store) == {"deleted": 1} and len(caplog.messages) == 1


@pytest.mark.parametrize("shared", ["", "baton-pages-1", "baton-pages-1/records"])
def test_a_folder_that_others_can_write_is_not_trusted_until_that_is_put_right(
    store, tmp_path, caplog, shared
):
    (tmp_path / shared).chmod(0o777)
    before, wary = snapshot(tmp_path), disk_store(tmp_path)
    wary.survey()
    assert load(wary, KEYS) == 0 and not save(wary, KEYS) and snapshot(tmp_path) == before
    (line,) = caplog.messages
    assert "chmod o-w" in line and set(faults(wary)) == {"unusable"}
    (tmp_path / shared).chmod(0o755)
    wary.survey()
    assert load(wary, KEYS) == 100


def test_the_folder_of_a_later_release_is_left_alone(store, tmp_path, caplog):
    (tmp_path / "baton-pages-1").rename(tmp_path / "baton-pages-2")
    before, older = snapshot(tmp_path), disk_store(tmp_path)
    older.survey(), older.raise_epoch(1)
    assert not save(older, KEYS) and snapshot(tmp_path) == before
    (line,) = caplog.messages
    assert "format 2" in line and "upgrade Baton" in line


def test_a_stopped_writer_costs_others_their_writes_but_no_load(store, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(folders, "LOCK_SECONDS", 0.02)
    with folders.Folder(tmp_path, lambda path: None).lock():
        assert not save(store, keys_of((2, 10))) and load(store, KEYS) == 100
    assert "has held the lock" in caplog.text and save(store, keys_of((2, 10)))


@contextmanager
def small_disk(path):
    """Yields a function that changes the mount's options."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k,mode=700", "tmpfs", path]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", path], check=True)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def test_a_disk_smaller_than_the_limit_keeps_the_newest(tmp_path, caplog):
    with small_disk(tmp_path):
        store = disk_store(tmp_path)
        for token in range(12):
            assert save(store, keys_of((token, 100)))
        assert load(store, keys_of((11, 100))) == 100 and load(store, keys_of((0, 100))) == 0
        assert store.used == on_disk(tmp_path) and set(faults(store)) == {"full"}
        assert len(caplog.messages) == 1


def test_a_disk_that_others_have_filled_is_used_again_once_there_is_room(tmp_path, caplog):
    with small_disk(tmp_path):
        (tmp_path / "filler").write_bytes(bytes(512 << 10))
        store = disk_store(tmp_path)
        assert not save(store, KEYS) and not save(store, KEYS) and load(store, KEYS) == 0
        (tmp_path / "filler").unlink()
        assert save(store, KEYS) and load(store, KEYS) == 100
        assert set(faults(store)) == {"full"} and len(caplog.messages) == 1


def test_a_read_only_disk_serves_what_it_has_and_is_written_again_later(tmp_path, caplog):
    with small_disk(tmp_path) as remount:
        store, new = disk_store(tmp_path), keys_of((2, 10))
        save(store, KEYS)
        remount("ro")
        assert not save(store, new) and not save(store, new)
        assert load(store, KEYS) == load(disk_store(tmp_path), KEYS) == 100
        (line,) = caplog.messages
        assert "Read-only file system" in line and faults(store) == {"unusable": 2}
        remount("rw")
        assert save(store, new) and store.used == on_disk(tmp_path)


WRITER = """
import os, sys
from pathlib import Path
from tests.support.tier_stores import *
store, first = disk_store(Path(sys.argv[1])), int(sys.argv[2])
if sys.argv[3] == "killed":
    save(store, keys_of((1, 10)))
    os.rename = lambda *_, **__: os.kill(os.getpid(), 9)
for token in range(first, first + 40):
    save(store, keys := keys_of((1, 10), (token, 90)))
    load(store, keys)
assert not faults(store), faults(store)
"""


def writer(folder, first, end="ends"):
    return subprocess.Popen([sys.executable, "-c", WRITER, folder, str(first), end], cwd=ROOT)


def test_a_writer_that_is_killed_leaves_nothing_behind(tmp_path, caplog):
    assert writer(tmp_path, 2, "killed").wait() == -signal.SIGKILL
    assert (tmp_path / "baton-pages-1" / "partial").exists()
    store = disk_store(tmp_path)
    store.survey()
    assert load(store, keys_of((1, 10), (2, 90))) == 10 and store.used == on_disk(tmp_path)
    assert sorted(os.listdir(tmp_path / "baton-pages-1")) == ["records", "usage"]
    assert faults(store) == {"damaged": 1} and len(caplog.messages) == 1


@pytest.mark.full
def test_processes_that_write_at_once_keep_one_count(tmp_path):
    assert [each.wait() for each in [writer(tmp_path, first) for first in (2, 12, 100)]] == [0] * 3
    assert 2**19 < disk_store(tmp_path).used == on_disk(tmp_path) <= 2**20
