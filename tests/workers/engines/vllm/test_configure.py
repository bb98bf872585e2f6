"""What vLLM makes of Baton's settings and requests, without a model running."""

import pytest

from tests.support.engines import request
from tests.support.tiny_llama import write_tiny_llama
from tests.support.vllm_workers import needs_vllm
from workers.api.config import EngineConfig
from workers.api.request import Sampling
from workers.checkpoint.files import locate
from workers.engines.vllm import start

pytestmark = needs_vllm


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    model = write_tiny_llama(
        tmp_path_factory.mktemp("model"), architectures=["LlamaForCausalLM"], head_dim=32
    )

    def configure(disaggregated=True, **options):
        config = EngineConfig(str(model), dtype="float32", vllm_options=options, disaggregated=disaggregated)
        start._prepare_environment(config)
        return start.configure(config, locate(config.model, weights=True))

    return configure


def test_a_step_has_the_limits_that_vllm_serve_would_choose(configure):
    """On a CPU they grow with the ranks, as on a GPU with its memory. vLLM's fallback is 2,048 and 128."""
    limits = configure(tensor_parallel_size=2).scheduler_config
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == (4096, 256)


def test_each_worker_has_its_own_draws_for_requests_without_a_seed(configure):
    assert configure(seed=0).model_config.seed != configure(seed=0).model_config.seed


def test_vllm_gets_only_a_seed_that_the_client_gave(configure):
    from workers.engines.vllm.sampling import Translator

    def seed(**fields):
        asked = request([5], sampling=Sampling(seed=7, **fields))
        return Translator(None, 272, v1_runner=False).request("name", asked).sampling_params.seed

    assert (seed(), seed(unseeded=True)) == (7, None)


def test_the_cache_is_opaque_only_where_it_must_be_and_then_has_no_hits_by_default(configure):
    def cache(**options):
        made = configure(disaggregated=False, **options)
        return made.kv_transfer_config.kv_connector, made.cache_config.enable_prefix_caching

    assert cache() == ("BatonConnector", True)
    assert cache(pipeline_parallel_size=2) == cache(enable_prefix_caching=False) == ("OpaqueConnector", False)
    assert cache(pipeline_parallel_size=2, enable_prefix_caching=True) == ("OpaqueConnector", True)


def test_a_length_that_changes_the_keys_and_dummy_weights_change_the_fingerprint(configure):
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "original_max_position_embeddings": 128}
    longrope = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}}

    def identity(**options):
        made = configure(**options)
        return start._identity(made, locate(made.model_config.model, weights=True), "weights")

    assert identity(max_model_len=128) == identity(max_model_len=256) != identity(load_format="dummy")
    short, long = (identity(hf_overrides=longrope, max_model_len=length) for length in (128, 256))
    assert short != long
