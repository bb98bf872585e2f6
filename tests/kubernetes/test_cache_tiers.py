"""The chart's volume for the disk cache."""

import pytest

from orchestrator.config.sources import config_from_args
from tests.kubernetes.chart import Refused, Release
from transfer.tiers.settings import TierSettings

HOST_PATH = {"hostPath": {"path": "/mnt/nvme/baton", "type": "Directory"}}


def volumes(release):
    """For each group that has one, where it is mounted and its source."""
    return {
        group: (mount["mountPath"], {key: volume[key] for key in volume.keys() - {"name"}})
        for group in release.groups
        for mount in release.container(group)["volumeMounts"]
        for volume in release.pod(group)["volumes"]
        if mount["name"] == volume["name"] == "cache"
    }


def test_only_workers_get_the_volume_and_are_told_where_it_is():
    release = Release({"settings": {"disk_cache_gib": 0.5, "host_cache_gib": 2}, "diskCache": HOST_PATH})
    assert volumes(release) == dict.fromkeys(["prefill", "decode"], ("/cache", HOST_PATH))
    assert config_from_args(release.args).tiers() == TierSettings(2**31, "/cache", 2**29)


def test_a_size_alone_gives_each_pod_a_folder_of_its_own():
    release = Release({"settings": {"disk_cache_gib": 8, "disk_cache_dir": "/kv"}, "singlePod": True})
    assert volumes(release) == {"workers": ("/kv", {"emptyDir": {}})}
    assert release.args["disk_cache_dir"] == "/kv"


def test_it_is_off_by_default_and_with_saved_values_that_lack_the_key():
    release = Release({"diskCache": None})
    assert not volumes(release) and not config_from_args(release.args).tiers().enabled


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"diskCache": HOST_PATH}, "needs a size"),
        ({"settings": {"disk_cache_dir": "/kv"}}, "needs a size"),
        ({"settings": {"disk_cache_dir": "kv", "disk_cache_gib": 1}}, "absolute path"),
        ({"settings": {"disk_cache_dir": "/models/", "disk_cache_gib": 1}}, "absolute path"),
        ({"settings": {"disk_cache_gib": 0.00001}}, "at least 0.0001"),
        ({"settings": {"engine": "sglang", "host_cache_gib": 1}}, "SGLang cannot resume"),
        ({"settings": {"host_cache_gib": 16}}, "count toward decode.memoryGi"),
    ],
)
def test_what_cannot_work_is_refused(values, cause):
    with pytest.raises(Refused, match=cause):
        Release(values)
