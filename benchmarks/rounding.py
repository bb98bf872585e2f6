"""How far rounding moves the answer to a worker's probe, and what a probe costs.

    python -m benchmarks.rounding MODEL [--dtype bfloat16] [--no-deterministic] [--engine vllm]

Each probe is answered alone, and then again in batches of random sizes, with prompts and decoding mixed.
"""

import argparse
import asyncio
import random
import time

from workers.api.config import EngineConfig, WorkerConfig
from workers.api.request import Request, Sampling
from workers.server.probing.answers import PROBES, Answer, distance, probe
from workers.server.worker import start_worker


async def measure(config: EngineConfig, batches: int) -> str:
    worker = await start_worker(WorkerConfig("decode", config, probe_seconds=3600))
    engine, prober, chance = worker._engine, worker._prober, random.Random(0)
    assert prober

    async def ask(number: int) -> Answer:
        answer = await prober.runner.answer(probe(number % PROBES, engine.max_length))
        assert answer
        return answer

    began = time.process_time()
    alone = [await ask(number) for number in range(PROBES)]
    cost, distances = (time.process_time() - began) / PROBES, []
    for batch in range(batches):
        ids = [f"{batch}.{number}" for number in range(chance.randint(1, 8))]
        for id in ids:
            prompt = chance.choices(range(3, 256), k=chance.randint(1, 24))
            engine.add(Request(id, prompt, 64, Sampling(temperature=0)))
        for number in range(PROBES):
            # The first shares its steps with prompts, and the others with decoding.
            distances.append(distance(alone[(batch + number) % PROBES], await ask(batch + number)))
        for id in ids:
            engine.cancel(id)
    await worker.stop()
    return f"largest difference in {len(distances)} answers: {max(distances):.2g}; {cost:.3f} s of CPU each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engine", default="torch")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--index-dtype", default="auto")
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction)
    parser.add_argument("--batches", type=int, default=20)
    options = vars(parser.parse_args())
    batches = options.pop("batches")
    config = EngineConfig(**options, max_length=512, cache_tokens=2048)
    print(asyncio.run(measure(config, batches)))


if __name__ == "__main__":
    main()
