"""Whether a deployment that starts without prefill workers can get some later."""

from orchestrator.config import vllm_settings
from orchestrator.config.settings import Config
from workers.api.vllm_options import handoff_problem


def why_no_prefill(config: Config) -> str | None:
    """What rules them out in the settings. A model's recurrent state shows only when a worker starts."""
    if not config.prefill and config.engine == "sglang":
        return "SGLang takes a handoff only if it was started as a decode server"
    if config.prefill or config.engine != "vllm":
        return None
    options = config.pool_vllm_options("decode")
    if problem := handoff_problem(options) or handoff_problem(config.pool_vllm_options("prefill")):
        return problem
    if options.get("enable_prefix_caching") is False:
        return "with enable_prefix_caching off, the decode workers have a cache that Baton does not read"
    try:
        vllm_settings.check(config.model_dump(exclude_unset=True), ("prefill", "decode"))
    except ValueError as error:
        return str(error)
    if config.ranks("prefill") != config.ranks("decode"):
        return "the decode workers have not cut their caches for a pool of another tensor_parallel_size"
    return None
