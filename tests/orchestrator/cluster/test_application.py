import pytest

from orchestrator.cluster.application import shares, with_gpu_share
from orchestrator.cluster.http import url_of
from orchestrator.config.settings import Config


@pytest.mark.parametrize(
    ("settings", "resources", "expected"),
    [
        ({}, {"CPU": 2}, (0, 1)),
        ({"prefill": 2, "decode": 2}, {"CPU": 2}, (0, 1)),
        ({"prefill": 0}, {"CPU": 2}, (0, 2)),
        ({}, {"CPU": 16, "GPU": 8}, (1, 8)),
        ({}, {"CPU": 16, "GPU": 1}, (0.5, 8)),
        ({"prefill": 2, "decode": 3}, {"CPU": 16, "GPU": 2}, (0.333, 3)),
        ({"device": "cpu"}, {"CPU": 2, "GPU": 2}, (0, 1)),
        ({"gpus_per_worker": 1, "threads": 4}, {}, (1, 4)),
    ],
)
def test_workers_share_the_cores_and_gpus(settings, resources, expected):
    assert shares(Config(**settings), resources) == expected


@pytest.mark.parametrize(("gpus", "share"), [(0, 1), (0.5, 0.5), (1, 1)])
def test_the_engine_learns_its_share_of_a_gpu(gpus, share):
    assert (
        with_gpu_share(Config(), gpus).worker("decode", host="127.0.0.1", threads=1).engine.gpu_share == share
    )


def test_the_url_is_one_that_a_client_can_use():
    assert url_of("0.0.0.0", 80, "10.0.0.2") == "http://10.0.0.2:80"
    assert url_of("::1", 80, "10.0.0.2") == "http://[::1]:80"
