"""Each round's figures, kept in a JSON file, so that parts can run at different times."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

BATON, ONE_VLLM, VLLM_PAIR, LLAMA_CPP = "Baton", "One vLLM", "vLLM pair", "llama.cpp"
DYNAMO, VLLM_ROUTER, NO_ROUTER = "Dynamo", "vllm-router", "No router"
Figures = dict[str, float]


@dataclass
class Result:
    """One system with one setting, in one part of the benchmark."""

    part: str
    system: str
    setting: str = ""
    load: str = ""
    """What was asked of it, in words."""
    rounds: list[Figures] = field(default_factory=list)
    latencies: dict[str, list[float]] = field(default_factory=dict)
    """Of all rounds, by kind, in order of size."""
    problem: str = ""
    """Why it was left out, or did not finish."""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.system, self.setting)))

    def median(self, figure: str) -> float:
        return statistics.median(each[figure] for each in self.rounds)


class Results:
    def __init__(self, path: Path, *, keep: bool) -> None:
        self._path = path
        self.all = (
            [Result(**each) for each in json.loads(path.read_bytes())] if keep and path.exists() else []
        )

    def save(self, result: Result) -> None:
        """It takes the place of an earlier one of its name, and of all in its part with another load."""
        self.all = [
            each
            for each in self.all
            if each.part != result.part or (each.name != result.name and each.load == result.load)
        ] + [result]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps([asdict(each) for each in self.all]))

    def finished(self, part: str, system: str | None = None) -> list[Result]:
        return [
            each
            for each in self.all
            if each.part == part and system in (None, each.system) and each.rounds and not each.problem
        ]
