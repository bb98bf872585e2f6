"""Where the peers are installed, by `make install-vllm` and `make install-peers`."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
VLLM = ROOT / ".venv-vllm/bin/vllm"
LLAMA_SERVER = ROOT / ".tools/llama-cpp/bin/llama-server"
GGUF_FOLDER = ROOT / ".tools/gguf"
PYTHON = ROOT / ".tools/peers/bin/python"
"""With Dynamo, vllm-router and `gguf`."""


class NotInstalled(Exception):
    """The peer is left out."""


def require(program: Path) -> str:
    if not program.exists():
        target = "install-vllm" if program == VLLM else "install-peers"
        raise NotInstalled(f"there is no {program}. `make {target}` installs it, or says why it cannot.")
    return str(program)
