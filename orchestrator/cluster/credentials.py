"""The credentials of a replica."""

import secrets

from orchestrator.cluster.ray_internals import KeyValueStore
from orchestrator.config.keys import reveal
from orchestrator.config.settings import Config
from transfer.rpc.credentials import Credentials

_KEY = "cluster-token"
_STORE = KeyValueStore("baton-secrets")


def cluster_credentials(config: Config) -> Credentials:
    """Blocks on Ray's head. Raises `ConfigError`."""
    return Credentials(reveal(config.cluster_token) or shared_token(), config.tls())


def shared_token() -> str:
    """The first replica to ask makes it. Whoever can read Ray's store can already run code on every node."""
    _STORE.put(_KEY, secrets.token_hex(32), overwrite=False)
    token = _STORE.get(_KEY)
    assert token
    return token
