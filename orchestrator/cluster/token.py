"""The credentials of a replica."""

import secrets

from ray.experimental import internal_kv

from orchestrator.config.keys import reveal
from orchestrator.config.settings import Config
from transfer.rpc.credentials import Credentials, load_tls

_KEY = b"cluster-token"
_NAMESPACE = b"baton-secrets"


def cluster_credentials(config: Config) -> Credentials:
    """Blocks on Ray's head. Raises `CredentialsError`."""
    token = reveal(config.cluster_token) or shared_token()
    return Credentials(token, load_tls(config.tls_dir) if config.tls_dir else None)


def shared_token() -> str:
    """The first replica to ask makes it. Whoever can read Ray's store can already run code on every node."""
    internal_kv._internal_kv_put(_KEY, secrets.token_hex(32), overwrite=False, namespace=_NAMESPACE)
    token: bytes = internal_kv._internal_kv_get(_KEY, namespace=_NAMESPACE)
    return token.decode()
