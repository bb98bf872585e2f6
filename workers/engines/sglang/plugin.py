"""The entry point that SGLang calls in each of its processes."""

import os

from workers.engines.sglang.messages import SOCKET_VARIABLE


def register() -> None:
    if SOCKET_VARIABLE in os.environ:
        from workers.engines.sglang.ranks.hooks import register_hooks

        register_hooks()
