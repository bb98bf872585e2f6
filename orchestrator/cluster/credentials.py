"""The credentials of a replica."""

import secrets

from orchestrator.cluster.ray_internals import KeyValueStore
from orchestrator.config.keys import reveal
from orchestrator.config.settings import Config
from transfer.rpc.credentials import Credentials

_STORE = KeyValueStore("baton-secrets")


def cluster_credentials(config: Config, application: str) -> Credentials:
    """Blocks on Ray's head. Raises `ConfigError`."""
    return Credentials(reveal(config.cluster_token) or shared_token(application), config.tls())


def shared_token(application: str) -> str:
    """The first replica to ask makes it. Whoever can read Ray's store can already run code on every node."""
    _STORE.put(application, secrets.token_hex(32), overwrite=False)
    token = _STORE.get(application)
    assert token
    return token
