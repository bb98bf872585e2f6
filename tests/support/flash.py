"""The part of DeepSeek-V4-Flash's config that shapes its cache, with a small vocabulary and hidden size."""

VOCABULARY = 512
CACHE_SHAPE = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
}
