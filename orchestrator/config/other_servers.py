"""What to do in place of a flag of vLLM or SGLang. docs/use/from-vllm.md has the same as a table."""

_ADVICE = {
    "use MODEL or --model": "model-path",
    "use --max-length": "max-model-len context-length",
    "use --gpus-per-worker, with --engine vllm or sglang": "tensor-parallel-size tp tp-size",
    "use --decode and --prefill, the numbers of workers": "data-parallel-size dp dp-size",
    "use --routers": "api-server-count tokenizer-worker-num",
    "use --max-sequences": "max-num-seqs max-running-requests",
    "use --chunk-tokens": "max-num-batched-tokens chunked-prefill-size",
    "use --page-tokens": "block-size page-size",
    "use --max-requests": "max-queued-requests",
    "use --api-keys, with commas between the keys, or --keys-file": "api-key",
    "use --admin-key": "admin-api-key",
    "use --cors-origins": "allowed-origins",
    "use --tool-format, or leave it out to have the format told from the model": "tool-call-parser",
    "use --checkpoint-sampling": "generation-config sampling-defaults",
    "use --default-thinking and --default-effort": "default-chat-template-kwargs",
    "use --deterministic": "enable-deterministic-inference",
    "use --host-cache-gib or --disk-cache-dir": "kv-offloading-size enable-hierarchical-cache hicache-size",
    "use --log-level": "uvicorn-log-level disable-log-requests enable-log-requests log-requests",
    "leave it out; --prefill and --decode set up the handoff, and --transport chooses its path": (
        "kv-transfer-config disaggregation-mode disaggregation-transfer-backend"
    ),
    "leave it out, since Baton does that by default": """
        enable-auto-tool-choice reasoning-parser enable-prefix-caching enable-chunked-prefill enable-metrics
        enable-prompt-tokens-details enable-cache-report enable-request-id-headers
    """,
    "leave it out; a request's `seed` makes its answer repeatable": "seed random-seed",
    "set the variable OTEL_EXPORTER_OTLP_ENDPOINT": "otlp-traces-endpoint enable-trace",
    "set the variable HF_HUB_CACHE": "download-dir",
    "set the variable HF_TOKEN": "hf-token",
    "put that file into the model's folder": "chat-template tokenizer tokenizer-path",
    "put a proxy with TLS before the server": "ssl-keyfile ssl-certfile",
    "Baton serves no adapters; merge them into the model": "enable-lora lora-modules lora-paths",
    "use --cache-tokens with the torch engine; vLLM takes it in --vllm-options": (
        "gpu-memory-utilization kv-cache-memory-bytes"
    ),
    "use --cache-tokens with the torch engine; SGLang takes it in --sglang-options": (
        "mem-fraction-static max-total-tokens"
    ),
    "use --speculate with the torch engine; vLLM takes it in --vllm-options": "speculative-config",
    "use --speculate with the torch engine; SGLang takes it in --sglang-options": "speculative-algorithm",
    "give it in --vllm-options or --sglang-options, with that --engine": """
        trust-remote-code quantization q kv-cache-dtype load-format enforce-eager enable-expert-parallel
        ep-size pipeline-parallel-size pp attention-backend compilation-config
    """,
}
ADVICE = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def advice_for(name: str) -> str | None:
    """`name` is a flag or a key of a config file, with `-` or `_`, or a part of vLLM's dotted form."""
    return ADVICE.get(name.lstrip("-").partition(".")[0].replace("_", "-").lower())
