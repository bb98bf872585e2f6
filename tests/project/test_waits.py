"""The docs' table of waits says what the code does."""

import re

from ray.serve._private.constants import REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD

from orchestrator.api.http import body, open_requests
from orchestrator.chat.grammar.compiler import CompilerLimits
from orchestrator.cli import remote, scale, status
from orchestrator.cluster import (
    application,
    driver,
    http_connection,
    replace,
    router_metrics,
    scaling,
    supervisor,
)
from orchestrator.cluster.replicas import JOIN_SECONDS
from orchestrator.config.settings import Config
from orchestrator.operations import dashboard, inspector, reports, routes
from orchestrator.routing.timeouts import Timeouts
from tests.support.paths import ROOT
from transfer.rpc import channels
from transfer.transports import nixl_agent
from workers.api import checkup_client, client, vllm_requirements
from workers.checkpoint import hub
from workers.engines.base import matchers
from workers.server.probing import prober, runner

CONFIG, GRPC = Config(), dict(channels._OPTIONS)
DEADLINES = {
    "A request's headers": [http_connection.KEEP_ALIVE_SECONDS],
    "A request's body": [body.SILENCE_SECONDS, body.UPLOAD_SECONDS],
    "A client that reads nothing": [http_connection.UNREAD_SECONDS, open_requests.STALLED_SECONDS],
    "Building a grammar": [CompilerLimits.deadline_seconds, CompilerLimits.cpu_seconds],
    "A worker's status": [Timeouts.poll_timeout, Timeouts.missed_polls],
    "A decode worker that can take a request": [Timeouts.replacement],
    "The workers, for a router that joins others on a port": [JOIN_SECONDS],
    "The rest of the pools, for a new router": [Timeouts.warm_up],
    "Introducing workers to each other": [client._STATUS_SECONDS],
    "Another router's metrics": [router_metrics._TIMEOUT_SECONDS],
    "A worker's figures for the overview": [inspector._STATUS_SECONDS],
    "Ray's head or dashboard, for the overview": list({reports.READ_SECONDS, routes._SIZES_SECONDS}),
    "A test handoff of `baton doctor`": [checkup_client._SECONDS_A_PAIR],
    "Ray's head or dashboard, to scale": list({scaling.HEAD_SECONDS, dashboard._TIMEOUT.total}),
    "Any gRPC connection": [GRPC["grpc.http2.ping_timeout_ms"] / 1000, GRPC["grpc.keepalive_time_ms"] / 1000],
    "A step, a fence or a digest": [CONFIG.hang_seconds],
    "Compiling a grammar on a worker": [matchers.GRAMMAR_SECONDS],
    "A probe": [runner.DEADLINE_SECONDS],
    "Routers to hear that a worker is wrong": [prober.RESTART_DELAY_SECONDS],
    "A handshake, a source's next message, or a read": [CONFIG.silence_seconds],
    "A fetch": [CONFIG.silence_seconds / 2],
    "A sink's next message": [CONFIG.lease_seconds],
    "Pages that are in quarantine, for a request": [CONFIG.silence_seconds],
    "The reads of a failed handoff": [CONFIG.quarantine_seconds],
    "The hub, after a failed download": [*hub.RETRY_SECONDS],
    "A decode worker, for a new router with `--slots`": [CONFIG.start_seconds],
    "Fetching, loading and warming up the model": [CONFIG.start_seconds],
    "`nvcc` to tell its version": [vllm_requirements.NVCC_SECONDS],
    "The application to be ready": [CONFIG.start_seconds],
    "A replica's health check": [application.HEALTH_CHECK_SECONDS, REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD],
    "Requests and leases, in a drain": [CONFIG.drain_seconds],
    "A replica to end after its drain": [application.STOP_SECONDS],
    "NIXL's thread to end": [nixl_agent.CLOSE_SECONDS],
    "The application to end after its drain": [driver.STOP_MARGIN_SECONDS],
    "KubeRay's new cluster, in a `Replace` upgrade": [replace.OPERATOR_SECONDS],
    "The old cluster to end after its drain": [replace.MARGIN_SECONDS],
    "Kubernetes or the old dashboard, for that Job": [replace.CALL_SECONDS],
    "Killed processes to be gone": [supervisor.KILL_SECONDS],
    "The pools, for `baton scale --wait`": [scale.WAIT_SECONDS],
    "The server, for `baton status`": [status.ANSWER_SECONDS],
    "The server, for `scale` and `doctor`": [remote.CONNECT_SECONDS, remote.ANSWER_SECONDS],
}
NO_DEADLINES = {"probe_seconds", "target_first_token_seconds", "target_token_gap_seconds"}


def table():
    """The cell with the deadline, for each wait."""
    page = (ROOT / "docs/understand/reliability.md").read_text()
    rows = page.partition("| Wait | Deadline | Owner | Then |\n")[2].partition("\n\n")[0].splitlines()[1:]
    return {wait: deadline for wait, deadline, _, _ in (row[2:-2].split(" | ") for row in rows)}


def test_each_deadline_is_the_codes():
    found = {wait: list(map(float, re.findall(r"\d[\d.]*", cell))) for wait, cell in table().items()}
    assert found == DEADLINES


def test_each_setting_for_a_deadline_is_listed_with_its_default():
    flags = re.findall(r"`--([a-z-]+)` (\d+)", " ".join(table().values()))
    settings = {name for name in Config.model_fields if name.endswith(("_seconds", "_polls"))} - NO_DEADLINES
    assert {(flag.replace("-", "_"), float(value)) for flag, value in flags} == {
        (name, getattr(CONFIG, name)) for name in settings
    }


def test_a_stopped_source_is_killed_before_its_sinks_restart():
    killed_after = application.HEALTH_CHECK_SECONDS * REPLICA_HEALTH_CHECK_UNHEALTHY_THRESHOLD
    assert killed_after + CONFIG.drain_seconds + application.STOP_SECONDS < CONFIG.quarantine_seconds
