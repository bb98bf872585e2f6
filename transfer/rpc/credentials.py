"""What workers and routers show one another: the cluster's token and, as an option, a certificate."""

import secrets
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

TLS_NAME = "baton"
"""The name that a worker's certificate must hold. It stands in for the address, which no one knows ahead."""

_FILES = ("tls.crt", "tls.key", "ca.crt")


class CredentialsError(Exception):
    """The TLS files cannot be used."""


@dataclass(frozen=True)
class Tls:
    """In PEM. Every member of the cluster may hold the same certificate, as server and as client."""

    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    tls: Tls | None = None


THIS_PROCESS = Credentials(secrets.token_hex(32))
"""The default: a server that is given no credentials answers its own process and that one's forks."""


def load_tls(folder: str) -> Tls:
    """Raises `CredentialsError`."""
    paths = [Path(folder).expanduser() / name for name in _FILES]
    try:
        tls = Tls(*(path.read_bytes() for path in paths))
        _rehearse(*paths)
    except ssl.SSLError as error:
        raise CredentialsError(
            f"the files in {folder} do not work together: {getattr(error, 'verify_message', error)}; tls.crt "
            f"must be signed by ca.crt, match tls.key, name DNS:{TLS_NAME}, and suit both servers and clients"
        ) from None
    except OSError as error:
        raise CredentialsError(
            f"cannot read {error.filename}: {error.strerror}; the folder needs {', '.join(_FILES)}"
        ) from None
    return tls


def _rehearse(certificate: Path, key: Path, authority: Path) -> None:
    """Shake hands with ourselves, in memory. gRPC would only report, later, that nobody answers."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for context in (client, server):
        context.load_cert_chain(certificate, key, password="")
        context.load_verify_locations(authority)
        context.verify_mode = ssl.CERT_REQUIRED
    ends = client.wrap_bio(down, up, server_hostname=TLS_NAME), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
