"""SGLang by itself. Run as a module, it writes greedy answers to the prompts in a file, all asked at once."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    from sglang import Engine

    model, file, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    engine = Engine(
        model_path=model,
        device="cpu",
        attention_backend="torch_native",
        dtype="float32",
        disable_overlap_schedule=True,
        skip_tokenizer_init=True,
        sleep_on_idle=True,
        max_total_tokens=8192,
    )
    settings = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    replies = engine.generate(
        input_ids=json.loads(file.read_text()), sampling_params=settings, return_logprob=True
    )
    file.write_text(json.dumps([reply["meta_info"]["output_token_logprobs"] for reply in replies]))
    engine.shutdown()
