"""Baton's router with its synthetic worker."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

from benchmarks.synthetic import embedded_ray, serve_synthetic
from orchestrator.config.settings import Config


def main(script: dict[str, Any], port: int) -> None:
    config = Config(model=script["model"], served_model_name="model", prefill=0, port=port)
    with embedded_ray():
        from ray import serve

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        serve.start(proxy_location="Disabled")
        serve_synthetic(config, script["tokens"], script["step_seconds"])
        while True:
            signal.pause()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()), int(sys.argv[2]))
