from unittest.mock import Mock

import pytest
from ray.experimental import internal_kv

from orchestrator.cluster import driver
from orchestrator.config.settings import Config


class Deploying(Exception):
    pass


def test_an_earlier_application_does_not_hold_the_planner_of_the_next(monkeypatch):
    store = {"held": "true", "planned": '{"decode": 5}'}
    monkeypatch.setattr(internal_kv, "_internal_kv_del", lambda key, namespace: store.pop(key))
    monkeypatch.setattr(driver, "join_ray", Mock())
    monkeypatch.setattr(driver, "serve", Mock(status=lambda: Mock(applications={})))
    monkeypatch.setattr(driver, "bind", Mock(side_effect=Deploying))
    with pytest.raises(Deploying):
        driver.Driver(Config(address="127.0.0.1:1", planner_gpus=4), None)._serve()
    assert store == {}
