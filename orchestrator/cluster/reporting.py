"""Connects a replica's reports to the store on Ray's head."""

from orchestrator.cluster.ray_internals import KeyValueStore


def report_store(application: str) -> KeyValueStore:
    return KeyValueStore(f"baton-reports-{application}")


def request_store(application: str) -> KeyValueStore:
    """For the routers' slow and failed requests."""
    return KeyValueStore(f"baton-requests-{application}")


def forget_reports(application: str) -> None:
    """They outlive an application, and the next one of its name would start with its totals and requests."""
    for store in (report_store(application), request_store(application)):
        for key in store.keys():  # noqa: SIM118
            store.delete(key)
