import pytest

from orchestrator.config.errors import ConfigError
from orchestrator.config.growth import why_no_prefill
from orchestrator.config.live import LIVE, changes_between, with_changes
from orchestrator.config.settings import Config

RUNNING = Config(api_keys="secret", planner_gpus=4, max_sequences=8)


def test_changes_come_to_the_same_as_a_start_with_them():
    wanted = Config(api_keys="secret", max_sequences=8, model_alias="a,b", log_level="WARN")
    changes = changes_between(RUNNING, wanted)
    assert changes == {"planner_gpus": None, "model_alias": ["a", "b"], "log_level": "warning"}
    assert with_changes(RUNNING, changes).model_dump() == wanted.model_dump()
    assert with_changes(RUNNING, {"max-requests": "7"}).max_requests == 7
    assert Config.model_fields.keys() >= LIVE


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "float32"}, "dtype cannot change in running replicas"),
        ({"max_request": 1}, "did you mean max_requests"),
        ({"max_requests": 0}, "max_requests in the router's user_config is 0"),
        ({"planner_gpus": 1}, "one worker in each pool takes 2"),
        (["log_level"], "key: value"),
    ],
)
def test_a_bad_change_is_named(changes, cause):
    with pytest.raises(ConfigError, match=cause):
        with_changes(RUNNING, changes)


@pytest.mark.parametrize(("key", "cause"), [("decode", "baton scale"), ("page_tokens", "needs a restart")])
def test_a_reload_refuses_what_it_cannot_do(key, cause):
    with pytest.raises(ConfigError, match=f"{key} changed.*{cause}"):
        changes_between(Config(), Config(**{key: 2}))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"vllm_options": {"pipeline_parallel_size": 2}}, "pipeline_parallel_size"),
        ({"decode_vllm_options": {"enable_sleep_mode": True}}, "enable_sleep_mode"),
        ({"prefill_vllm_options": {"swa_bounded_replay": True}}, "swa_bounded_replay"),
        ({"vllm_options": {"enable_prefix_caching": False}}, "enable_prefix_caching"),
        ({"decode_vllm_options": {"speculative_config": {"method": "mtp"}}}, "drafter"),
        ({"decode_gpus_per_worker": 2}, "tensor_parallel_size"),
    ],
)
def test_what_rules_out_a_later_prefill_pool_is_named(given, cause):
    assert cause in why_no_prefill(Config(engine="vllm", prefill=0, **given))


def test_a_later_prefill_worker_refuses_a_cache_that_no_handoff_carries():
    config = Config(engine="vllm", prefill=0, gpus_per_worker=2)
    assert why_no_prefill(config) is None
    engines = [config.worker(role, host="127.0.0.1", threads=1).engine for role in ("prefill", "decode")]
    assert [engine.disaggregated for engine in engines] == [True, False]
