import contextlib

import pytest

from tests.kubernetes.apiserver import ApiServer
from tests.support.network import require_isolation
from tests.support.paths import shared


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    require_isolation()
    schemas = [shared("data", "kuberay", f"ray.io_{kind}.yaml") for kind in ("rayservices", "rayclusters")]
    folder = tmp_path_factory.mktemp("kubernetes")
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECACHEDIR", str(folder))
        server = ApiServer(folder, stack)
        for schema in schemas:
            server.define_from(schema)
        for kind in ("PodMonitor", "PrometheusRule"):
            server.define(any_fields(kind))
        yield server


def any_fields(kind):
    """Stands in for a type of the Prometheus Operator's, and checks none of its fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    names = {"kind": kind, "plural": plural}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version]},
    }
