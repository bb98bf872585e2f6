"""The sampling settings that a checkpoint can recommend, and the values that a request may give them."""

import math

from workers.checkpoint.files import Checkpoint, CheckpointError, read_json

RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
}


def recommended_sampling(checkpoint: Checkpoint) -> dict[str, float]:
    """What its generation_config.json sets, if it has one. Raises `CheckpointError`."""
    path = checkpoint.path / "generation_config.json"
    config = read_json(path) if path.exists() else {}
    found = {name: config[name] for name in RANGES if config.get(name) is not None}
    for name, value in found.items():
        low, high = RANGES[name]
        if type(value) not in (int, float) or not low <= value <= high or (name == "top_k" and value % 1):
            raise CheckpointError(
                f"{path} sets {name} to {value!r}, which no request may; "
                "correct it, or drop --checkpoint-sampling"
            )
    if "top_k" in found:
        found["top_k"] = int(found["top_k"])
    return found | ({"temperature": 0} if config.get("do_sample") is False else {})
