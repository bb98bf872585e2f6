"""vLLM by itself, in this process, with a worker's options."""

from dataclasses import dataclass

from workers.checkpoint.files import locate
from workers.engines.vllm import start


@dataclass
class Single:
    tokens: list[list[int]]
    share: float
    """Of the drafted tokens, those that were accepted."""


def single_vllm(config, requests):
    """Greedy answers, by vLLM's own loop and counters. `config` is an `EngineConfig` with a drafter."""
    start._prepare_environment(config)
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    options = config.vllm_options | {"speculative_config": dict(config.vllm_options["speculative_config"])}
    if locate(config.model, weights=False).config.get("kv_lora_rank"):
        # As in a worker: with vLLM's own CPU operators, MLA's answers are wrong.
        options["compilation_config"] = {"custom_ops": ["none"]}
    llm = LLM(
        config.model,
        dtype=config.dtype,
        enforce_eager=True,
        skip_tokenizer_init=True,
        disable_log_stats=False,
        **options,
    )
    answers = []
    # One at a time, since the V1 runner's drafts depend on where a prompt is cut into chunks.
    for one in requests:
        params = SamplingParams(temperature=0, max_tokens=one.max_tokens, ignore_eos=True, detokenize=False)
        answers += llm.generate({"prompt_token_ids": list(one.prompt)}, params, use_tqdm=False)
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
    share = counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]
    return Single([list(answer.outputs[0].token_ids) for answer in answers], share)
