"""The settings of the cache tiers, from the flags to a worker."""

import pytest

from orchestrator.cluster import tier_checks
from orchestrator.config.errors import ConfigError
from orchestrator.config.sources import load_config
from transfer.tiers.settings import TierSettings


@pytest.fixture
def tiers(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(tier_checks, "host_memory", lambda: 8 << 30)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)

    def tiers(**flags):
        config = tier_checks.check_tiers(load_config(flags, {}))
        return config.worker("decode", host="127.0.0.1", threads=1).tiers

    return tiers


@pytest.mark.parametrize("folder", ["new/cache", "~/new/cache/"])
def test_fractions_and_a_folder_reach_the_worker(tiers, tmp_path, folder):
    given = tiers(host_cache_gib="3.5", disk_cache_dir=folder, disk_cache_gib="0.25")
    assert given == TierSettings(7 << 29, str(tmp_path / "new" / "cache"), 1 << 28)


def test_a_new_folder_may_be_in_a_sticky_one(tiers, tmp_path):
    (tmp_path / "shared").chmod(0o1777)
    assert tiers(disk_cache_dir="shared/new", disk_cache_gib="1").enabled


def test_they_are_off_by_default_and_with_a_size_of_0(tiers):
    assert not tiers().enabled and not tiers(disk_cache_dir="file", disk_cache_gib="0").enabled


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"disk_cache_dir": "cache"}, "give --disk-cache-gib too"),
        ({"disk_cache_gib": "1"}, "give --disk-cache-dir too"),
        ({"engine": "sglang", "host_cache_gib": "1"}, "SGLang cannot resume"),
        ({"engine": "sglang", "disk_cache_dir": "cache", "disk_cache_gib": "1"}, "SGLang cannot resume"),
        ({"host_cache_gib": "-1"}, "--host-cache-gib is '-1'"),
        ({"host_cache_gib": "nan"}, "--host-cache-gib is 'nan'"),
        ({"host_cache_gib": "1e-9"}, "at least 0.0001"),
        ({"host_cache_gib": "4"}, "4 for each of 2 workers, but this host has 8.0 GiB"),
        ({"disk_cache_dir": "cache", "disk_cache_gib": "1e300"}, "--disk-cache-gib is '1e300'"),
        ({"disk_cache_dir": "file/cache", "disk_cache_gib": "1"}, "file is not a folder"),
        ({"disk_cache_dir": "shared", "disk_cache_gib": "1"}, "chmod o-w"),
        ({"disk_cache_dir": "shared/new", "disk_cache_gib": "1"}, "chmod o-w"),
        ({"disk_cache_dir": "cache", "disk_cache_gib": "1", "address": "auto"}, "an absolute one"),
    ],
)
def test_what_cannot_work_is_named(tiers, flags, message):
    with pytest.raises(ConfigError, match=message):
        tiers(**flags)
