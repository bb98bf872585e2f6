"""Variables that Ray reads when it is imported, and so must be set before a process starts."""

import site
from collections.abc import Mapping
from pathlib import Path

# By default a replica wakes ten times a second to export Serve's request metrics, which stay empty here.
_RARE_METRICS = {"RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "30000"}

REPLICA = {
    **_RARE_METRICS,
    # vLLM starts `python -m` and `python -c`, which would import from the working directory.
    "PYTHONSAFEPATH": "1",
}

# Unless these are set, Ray lets the files with a replica's output grow without end.
LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(50 * 2**20), "RAY_ROTATION_BACKUP_COUNT": "3"}

DRIVER = {
    # Under `uv run`, Ray would copy the working directory to its shared folder, and import from there.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

LOOPBACK = {
    # Despite its name, this keeps Ray on any system from looking for an outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

_DEFAULTS = {
    **LOG_ROTATION,
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns about Ray's own calls.
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    # By default Ray's workers yield the CPU to every other process on the machine.
    "RAY_worker_niceness": "0",
    # Loading a model is slow by nature, and a single node has nothing to wait for.
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "1800",
    # At ten rounds a second, an idle controller and its questions to Ray take 6% of a core.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    # Every replica has a runtime environment, so it could not use a process that was started ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A hung worker cannot drain, and holds its GPU until it is killed.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}


def replica_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` is that of the process that deploys, whose limits for logs hold."""
    return REPLICA | {name: environ.get(name) or value for name, value in LOG_ROTATION.items()}


def ray_token_path(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().absolute()


def embedded_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for a process that starts an embedded Ray."""
    return {
        **{name: value for name, value in _DEFAULTS.items() if name not in environ},
        **DRIVER,
        **LOOPBACK,
        **_RARE_METRICS,  # The replicas are forks of this process.
        # Ray's own processes get another home, and must still find these.
        "RAY_AUTH_TOKEN_PATH": str(ray_token_path(environ)),
        "PYTHONUSERBASE": site.getuserbase(),
    }
