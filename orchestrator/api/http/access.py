"""Decides who may call what, from a request's method, path and headers alone."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from orchestrator.api.errors import ApiError
from orchestrator.config.api import ApiSettings

OPEN_PATHS = frozenset({"/", "/health", "/metrics"})
"""Anyone may read these. Every other path needs a key, whether or not it has a route."""
# Prefixes, since a route's pattern also matches its path followed by a line break.
ADMIN_PREFIXES = ("/status", "/admin")

_HOW = "as `Authorization: Bearer KEY` or `x-api-key: KEY`"


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    """Names the key by its place in the settings, so it is safe to show. Empty where no key is needed."""
    digest: bytes = field(default=b"", repr=False)

    def salt(self, cache_salt: bytes) -> bytes:
        """The salt of this caller's pages. It is keyed, so no `cache_salt` can lead to another key's."""
        return hmac.digest(self.digest, cache_salt, "sha256") if self.digest else cache_salt


class Access:
    def __init__(self, settings: ApiSettings) -> None:
        self._users = [Caller(f"key-{n}", _digest(key)) for n, key in enumerate(settings.api_keys, 1)]
        self._admins = [Caller("admin", _digest(settings.admin_key))] if settings.admin_key else []
        self._on_loopback = settings.on_loopback

    def admit(self, method: str, path: str, headers: Headers) -> Caller:
        """Raises `ApiError`, with 401 or 403."""
        if path in OPEN_PATHS and method in ("GET", "HEAD"):
            return Caller()
        if path.startswith(ADMIN_PREFIXES):
            return self._admit_admin(headers)
        if not self._users:
            return Caller()
        offered = _offered(headers)
        if caller := _find([*self._users, *self._admins], offered):
            return caller
        problem = "The API key is not valid. Send a valid one" if offered else "There is no API key. Send one"
        raise ApiError(401, f"{problem} {_HOW}.", code="invalid_api_key")

    def _admit_admin(self, headers: Headers) -> Caller:
        if _is_cross_origin(headers):
            raise ApiError(403, "A page on another origin may not use this route.", code="cross_origin")
        if not self._users and not self._admins:
            self._refuse_rebinding(headers)
            return Caller()
        offered = _offered(headers)
        if caller := _find(self._admins, offered):
            return caller
        advice = f"Send it {_HOW}." if self._admins else "The server has none; set BATON_ADMIN_KEY."
        status, code = (403, "not_admin") if _find(self._users, offered) else (401, "invalid_api_key")
        raise ApiError(status, f"This route needs the admin key. {advice}", code=code)

    def _refuse_rebinding(self, headers: Headers) -> None:
        """A page whose owner points its name at this server looks same-origin. It knows no key, though."""
        origin = headers.get("origin", "")
        # Beyond loopback, proxies bring names of their own, so only a page is suspect. A page that came
        # over TLS is not: its browser has checked a certificate for that name.
        suspect = self._on_loopback or origin.startswith("http:")
        if suspect and not _is_local(headers.get("host", "")):
            raise ApiError(
                403,
                "With no admin key, this route does not answer under a domain name. "
                "Use localhost or the server's IP address, or set BATON_ADMIN_KEY.",
                code="foreign_host",
            )


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them gives away neither a key's text nor its length."""
    return hashlib.sha256(key.encode()).digest()


def _offered(headers: Headers) -> list[bytes]:
    """Some clients send both headers, one of them with a placeholder."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [_digest(key.strip()) for key in keys if key.strip()]


def _find(callers: Sequence[Caller], offered: Sequence[bytes]) -> Caller | None:
    found = [caller for digest in offered for caller in callers if hmac.compare_digest(caller.digest, digest)]
    return found[0] if found else None


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set both headers, and no page can. The first is right even if a proxy rewrites the host."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "?").lower()


def _is_local(host: str) -> bool:
    """Whether public DNS has no say over a Host header: it is an address, or a name with no domain."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if "." in name and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
