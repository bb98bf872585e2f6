import grp
import os
import pwd
from types import SimpleNamespace

import pytest

from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import load_config
from tests.support.certificates import write_tls
from workers.permissions import exposure

OTHER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    path = tmp_path / "folder" / "baton.yaml"
    path.parent.mkdir(0o755)
    path.write_text("decode: 3")
    return path


@pytest.mark.parametrize(("folder", "mode"), [(0o755, 0o644), (0o1777, 0o644), (0o700, 0o400)])
def test_a_file_that_only_its_owner_can_change_is_read(file, folder, mode):
    file.parent.chmod(folder)
    file.chmod(mode)
    assert load_config({}, {}, file).decode == 3


@pytest.mark.parametrize(("folder", "mode"), [(0o755, 0o666), (0o777, 0o600), (0o1777, 0o646)])
def test_a_file_that_anyone_can_change_or_replace_is_refused(file, folder, mode):
    file.parent.chmod(folder)
    file.chmod(mode)
    with pytest.raises(ConfigError, match=f"config file {file}: everyone can write .*chmod o-w"):
        load_config({}, {"BATON_CONFIG": str(file)})


def test_a_link_is_as_safe_as_its_folder_and_its_target(file, tmp_path):
    (tmp_path / "links").mkdir(0o755)
    link = tmp_path / "links" / "link"
    link.symlink_to("../folder/baton.yaml")
    assert exposure(link) is None
    for folder in (link.parent, file.parent):
        folder.chmod(0o777)
        assert f"everyone can write {folder};" in exposure(link)
        folder.chmod(0o755)


def test_anyone_can_make_what_is_missing_from_a_sticky_folder(file):
    assert exposure(file.parent / "a" / "b") is None
    file.parent.chmod(0o1777)
    assert "everyone can write" in exposure(file.parent / "a" / "b")


@as_root
def test_another_users_file_is_refused_unless_that_user_ran_sudo(file, monkeypatch):
    os.chown(file, OTHER, -1)
    assert f"belongs to user {OTHER}" in exposure(file)
    monkeypatch.setenv("SUDO_UID", str(OTHER))
    assert exposure(file) is None


@pytest.mark.parametrize("kind", ["private", "primary", "listed", "shared", "secondary", "unknown"])
def test_a_umask_of_002_is_safe_only_with_a_private_group(file, monkeypatch, kind):
    """A directory service may list neither its users nor a group's members, as in the last three."""
    group = os.getegid() or OTHER
    for path, mode in ((file, 0o664), (file.parent, 0o775)):
        os.chown(path, -1, group)
        path.chmod(mode)
    me = SimpleNamespace(pw_name="me", pw_uid=os.geteuid(), pw_gid=group + (kind == "secondary"))
    other = SimpleNamespace(pw_name="other", pw_uid=OTHER, pw_gid=group + (kind != "primary"))
    entry = SimpleNamespace(
        gr_name="staff" if kind == "shared" else "me", gr_mem=["other"] * (kind == "listed")
    )
    monkeypatch.setattr(pwd, "getpwall", lambda: [me, other])
    monkeypatch.setattr(pwd, "getpwnam", {"me": me, "other": other}.__getitem__)
    monkeypatch.setattr(grp, "getgrgid", ({} if kind == "unknown" else {group: entry}).__getitem__)
    assert ("chmod g-w" in (exposure(file) or "")) == (kind != "private")


@as_root
def test_a_secret_with_a_pods_fs_group_is_safe(file, monkeypatch):
    os.chown(file, -1, OTHER)
    file.chmod(0o660)
    assert "chmod g-w" in exposure(file)
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_RDONLY))
    assert exposure(file) is None


def test_a_read_only_mount_is_safe_whatever_its_modes(file, monkeypatch):
    file.parent.chmod(0o777)
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_RDONLY))
    assert exposure(file) is None


def test_a_pods_volume_is_safe_whatever_its_modes(file, monkeypatch):
    volume = type(file)("/dev/shm")
    assert exposure(volume)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert exposure(volume) is None


def test_a_config_can_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"decode: 3")
    os.close(writer)
    assert load_config({}, {"BATON_CONFIG": f"/dev/fd/{reader}"}).decode == 3
    os.close(reader)


@pytest.mark.parametrize("name", ["tls.crt", "tls.key", "ca.crt"])
def test_a_tls_file_that_anyone_can_change_is_refused(file, name):
    write_tls(file.parent)
    config = Config(tls_dir=str(file.parent))
    assert config.tls()
    (file.parent / name).chmod(0o666)
    with pytest.raises(ConfigError, match=f"TLS file .*{name}: everyone"):
        config.tls()
