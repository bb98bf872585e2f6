from unittest.mock import Mock

import pytest
from ray.experimental import internal_kv

from orchestrator.cluster import driver
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config


class Deploying(Exception):
    pass


def test_an_application_resets_the_planner_and_the_settings_of_its_name_and_no_other(monkeypatch):
    store = {(f"baton-planner-{name}".encode(), key): "1" for name in "ab" for key in ("held", "planned")}
    monkeypatch.setattr(internal_kv, "_internal_kv_del", lambda key, namespace: store.pop((namespace, key)))
    monkeypatch.setattr(driver, "join_ray", Mock())
    monkeypatch.setattr(driver, "publish", publish := Mock())
    monkeypatch.setattr(driver, "forget_reports", forget_reports := Mock())
    monkeypatch.setattr(driver, "serve", Mock(status=lambda: Mock(applications={})))
    monkeypatch.setattr(driver, "bind", Mock(side_effect=Deploying))
    with pytest.raises(Deploying):
        driver.Driver(Config(address="127.0.0.1:1", name="a", planner_gpus=4), None)._serve()
    assert [namespace for namespace, _ in store] == [b"baton-planner-b"] * 2
    publish.assert_called_once_with("a", {})
    forget_reports.assert_called_once_with("a")


def test_a_host_with_too_few_gpus_is_refused_before_anything_is_deployed(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "start_ray", Mock())
    monkeypatch.setattr(driver.ray, "cluster_resources", lambda: {"GPU": 1})
    monkeypatch.setattr(driver, "serve", None)
    with pytest.raises(ConfigError, match="need 2 GPUs"):
        driver.Driver(Config(gpus_per_worker=1), tmp_path)._serve()


def test_an_application_that_never_becomes_ready_is_given_up(monkeypatch):
    monkeypatch.setattr(driver, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(driver, "start_failure", Mock(side_effect=[None] * 500))
    monkeypatch.setattr(driver, "progress", lambda *_: "decode 0 of 1")
    monkeypatch.setattr(driver, "serve", Mock())
    with pytest.raises(driver.DeploymentError, match=r"decode 0 of 1.*--start-seconds"):
        driver.Driver(Config(start_seconds=0.01), None)._wait_until_ready(Mock())


def test_a_long_start_says_that_it_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(driver, "POLL_SECONDS", 0)
    monkeypatch.setattr(driver, "time", Mock(monotonic=iter(range(99)).__next__))
    monkeypatch.setattr(driver, "start_failure", lambda status: None)
    monkeypatch.setattr(driver, "progress", lambda *_: "Loading")
    monkeypatch.setattr(driver, "serve", Mock())
    with pytest.raises(driver.DeploymentError):
        driver.Driver(Config(start_seconds=40), None)._wait_until_ready(Mock())
    assert capsys.readouterr().err.splitlines() == [f"Loading ({seconds} s)" for seconds in (1, 15, 30)]
