"""What `baton serve` tells its user while it starts."""

import json
import shlex

from ray.serve.schema import ApplicationStatusOverview

from orchestrator.config.settings import Config
from orchestrator.operations.dashboard import cause_of_failed_start


def progress(status: ApplicationStatusOverview, config: Config) -> str:
    wanted = {**config.pools, "router": config.routers}
    states = {name: deployment.replica_states for name, deployment in status.deployments.items()}
    running = {
        name: sum(count for state, count in counts.items() if state == "RUNNING")
        for name, counts in states.items()
    }
    counts = [f"{name} {running.get(name, 0)}/{count}" for name, count in wanted.items()]
    waits = {
        deployment.message for deployment in status.deployments.values() if "schedul" in deployment.message
    }
    return " ".join([f"Loading {config.served_model_name}: {', '.join(counts)}", *sorted(waits)])


def start_failure(status: ApplicationStatusOverview) -> str | None:
    """The cause, as soon as any replica has failed to start. Serve would try several times more."""
    for name, deployment in status.deployments.items():
        if cause := cause_of_failed_start(deployment.message):
            return f"a {name} replica failed to start: {cause}"
    return status.message if status.status == "DEPLOY_FAILED" else None


def banner(config: Config, url: str, dashboard: str | None, token_path: str | None) -> str:
    body = {
        "model": config.served_model_name,
        "messages": [{"role": "user", "content": "Hello!"}],
        "max_tokens": 64,
    }
    key = '-H "Authorization: Bearer $KEY" ' if config.api_keys or config.keys_file else ""
    lines = [
        f"Baton is ready at {url}, with {config.prefill} prefill and {config.decode} decode workers. Try:",
        f"  curl {url}/v1/chat/completions {key}-H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}",
    ]
    if dashboard:
        lines.insert(0, f"Ray's dashboard is at http://{dashboard}; log in with the token in {token_path}")
    return "\n".join(lines)
