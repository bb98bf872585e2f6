import pytest

from orchestrator.cluster.resources import check_gpus, with_gpu_share, worker_gpus, worker_threads
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import load_config

VLLM = {"engine": "vllm"}


def ranks(size):
    return {"tensor_parallel_size": size}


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
    config = Config(**settings)
    for role, gpus in worker_gpus(config, resources).items():
        assert (gpus, worker_threads(config, role, resources)) == expected


@pytest.mark.parametrize(
    ("settings", "gpus", "sizes"),
    [
        ({"gpus_per_worker": 2}, [2, 2], [2, 2]),
        ({"gpus_per_worker": 2, "vllm_options": ranks(2)}, [2, 2], [2, 2]),
        ({"decode_gpus_per_worker": 2}, [1, 2], [1, 2]),
        ({"decode_vllm_options": ranks(2)}, [1, 2], [1, 2]),
        ({"gpus_per_worker": 2, "decode_gpus_per_worker": 1}, [2, 1], [2, 1]),
        ({"gpus_per_worker": 2, "decode_vllm_options": ranks(1)}, [2, 1], [2, 1]),
        ({"vllm_options": ranks(2), "prefill_gpus_per_worker": 0.5}, [0.5, 2], [1, 2]),
        ({"prefill": 4, "decode_gpus_per_worker": 2}, [0.5, 2], [1, 2]),
        ({"device": "cpu", "decode_vllm_options": ranks(2)}, [0, 0], [1, 2]),
    ],
)
def test_each_pool_has_its_own_gpus_and_ranks(settings, gpus, sizes):
    config = load_config(VLLM | settings, {})
    check_gpus(config, {"GPU": 4})
    found = worker_gpus(config, {"GPU": 4})
    assert list(found.values()) == gpus
    for (role, each), size in zip(found.items(), sizes, strict=True):
        engine = with_gpu_share(config, role, each).worker(role, host="127.0.0.1", threads=1).engine
        assert engine.vllm_options.get("tensor_parallel_size", 1) == size
        assert engine.pool_ranks == (() if sizes[0] == sizes[1] else (1, 2))
        assert ("gpu_memory_utilization" in engine.vllm_options) == (each == 0.5)


def test_cores_are_shared_by_ranks():
    config = Config(**VLLM, decode_gpus_per_worker=4)
    assert [worker_threads(config, role, {"CPU": 20}) for role in config.pools] == [4, 16]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode_gpus_per_worker": 2}, "decode_gpus_per_worker is above 1.*--engine vllm"),
        (VLLM | {"gpus_per_worker": 1.5}, "a share of one GPU, or a whole number"),
        (VLLM | {"decode_gpus_per_worker": 2, "decode_vllm_options": ranks(4)}, "is 2, but.* is 4"),
        (VLLM | {"decode_gpus_per_worker": 4, "planner_gpus": 4}, "one worker in each pool takes 5"),
    ],
)
def test_sizes_that_cannot_be_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(settings, {})


@pytest.mark.parametrize(
    ("settings", "present", "message"),
    [
        ({"device": "cuda"}, 0, "Ray finds no GPU"),
        ({"gpus_per_worker": 1}, 0, "need 2 GPUs"),
        ({"decode": 2, "gpus_per_worker": 0.6}, 2, "need 3 GPUs"),
        (VLLM | {"vllm_options": ranks(4)}, 4, r"need 8 GPUs \(1 x 4 for prefill and 1 x 4 for decode\)"),
        (VLLM | {"decode_gpus_per_worker": 2}, 2, "need 3 GPUs .* but Ray finds 2"),
    ],
)
def test_too_few_gpus_are_refused_with_the_count(settings, present, message):
    with pytest.raises(ConfigError, match=message):
        check_gpus(Config(**settings), {"GPU": present})


@pytest.mark.parametrize(("gpus", "share"), [(0, 1), (0.5, 0.5), (1, 1)])
def test_the_engine_learns_its_share_of_a_gpu(gpus, share):
    config = with_gpu_share(Config(), "decode", gpus)
    assert config.worker("decode", host="127.0.0.1", threads=1).engine.gpu_share == share
