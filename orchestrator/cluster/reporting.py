"""Connects a replica's reports to the store on Ray's head."""

from orchestrator.cluster.ray_internals import KeyValueStore


def report_store(application: str) -> KeyValueStore:
    return KeyValueStore(f"baton-reports-{application}")


def forget_reports(application: str) -> None:
    """They outlive an application, and the next one of its name would start with its totals."""
    store = report_store(application)
    for key in store.keys():  # noqa: SIM118
        store.delete(key)
