"""Ray's command line, for a pod in a closed network on a busy machine."""

import os

from ray._private import node, ray_constants, services
from ray._raylet import DASHBOARD_AGENT_LISTEN_PORT_NAME, persist_port
from ray.scripts.scripts import main

start_raylet = node.Node.start_raylet


def start_raylet_with_known_ports(self, *arguments, **options):
    """A raylet aborts unless it learns its agents' ports within 15 seconds, and no setting changes that."""
    params = self._ray_params
    params.metrics_agent_port, params.runtime_env_agent_port, params.metrics_export_port = 8081, 8082, 8080
    listen = params.dashboard_agent_listen_port
    persist_port(self._session_dir, self._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, listen)
    start_raylet(self, *arguments, **options)


if __name__ == "__main__":
    node.Node.start_raylet = start_raylet_with_known_ports
    # With LOOPBACK no process of Ray's looks for an outward address, but `ray start` then refuses to join
    # a head. So this one process may join, and is told its address.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda _: os.environ["ADDRESS"]
    main()
