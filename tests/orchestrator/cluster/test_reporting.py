from ray.experimental import internal_kv

from orchestrator.cluster.reporting import forget_reports


def test_an_application_starts_without_the_figures_and_requests_of_the_last_of_its_name(monkeypatch):
    stores = {f"baton-{kind}-{name}".encode(): {"old"} for kind in ("reports", "requests") for name in "ab"}
    monkeypatch.setattr(
        internal_kv, "_internal_kv_list", lambda _, namespace: [key.encode() for key in stores[namespace]]
    )
    monkeypatch.setattr(internal_kv, "_internal_kv_del", lambda key, namespace: stores[namespace].remove(key))
    forget_reports("a")
    assert [name for name, keys in stores.items() if keys] == [b"baton-reports-b", b"baton-requests-b"]
