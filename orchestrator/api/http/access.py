"""Decides who may call what, from a request's method, path and headers alone."""

import ipaddress
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from orchestrator.api.errors import ApiError
from orchestrator.api.keys.caller import Caller, digest_of
from orchestrator.api.keys.keyring import Keyring
from orchestrator.config.api import ApiSettings
from orchestrator.config.lists import ANY_ORIGIN

OPEN_PATHS = frozenset({"/", "/health", "/metrics"})
"""Anyone may read these. Every other path needs a key, whether or not it has a route."""
# Prefixes, since a route's pattern also matches its path followed by a line break.
ADMIN_PREFIXES = ("/status", "/admin")

_HOW = "as `Authorization: Bearer KEY` or `x-api-key: KEY`"


class Access:
    def __init__(self, settings: ApiSettings, keyring: Keyring) -> None:
        self._keyring = keyring
        admin = Caller("admin", digest_of(settings.admin_key))
        self._admins = {admin.digest: admin} if settings.admin_key else {}
        self._on_loopback = settings.on_loopback
        # With `*`, a page still needs a key.
        self._origins = frozenset(settings.cors_origins) - {ANY_ORIGIN}

    def admit(self, method: str, path: str, headers: Headers) -> Caller:
        """Raises `ApiError`, with 401 or 403."""
        if path.startswith(ADMIN_PREFIXES):
            return self._admit_admin(method, headers)
        reads = method in ("GET", "HEAD")
        # The status page holds no data. A link may lead to it, and it is where the admin key is typed.
        if reads and path == "/" and (self._admins or headers.get("sec-fetch-mode") == "navigate"):
            return Caller()
        offered, required = _offered(headers), self._keyring.required
        if required and (caller := _find(self._keyring.callers, offered) or _find(self._admins, offered)):
            return caller
        if not required or (reads and path in OPEN_PATHS):
            if headers.get("origin") not in self._origins:
                _refuse_pages(method, headers)
            return Caller()
        problem = "The API key is not valid. Send a valid one" if offered else "There is no API key. Send one"
        raise ApiError(401, f"{problem} {_HOW}.", code="invalid_api_key")

    def _admit_admin(self, method: str, headers: Headers) -> Caller:
        if _is_cross_origin(headers):
            raise ApiError(403, "A page on another origin may not use this route.", code="cross_origin")
        if not self._keyring.required and not self._admins:
            self._refuse_rebinding(method, headers)
            return Caller()
        offered = _offered(headers)
        if caller := _find(self._admins, offered):
            return caller
        advice = f"Send it {_HOW}." if self._admins else "The server has none; set BATON_ADMIN_KEY."
        if _find(self._keyring.callers, offered):
            status, code, problem = 403, "not_admin", "That is an API key."
        else:
            status, code, problem = (
                401,
                "invalid_api_key",
                "That key is not valid." if offered else "No key was sent.",
            )
        raise ApiError(status, f"{problem} This route needs the admin key. {advice}", code=code)

    def _refuse_rebinding(self, method: str, headers: Headers) -> None:
        """A page whose owner points its name at this server looks same-origin. It knows no key, though."""
        # Beyond loopback, proxies bring names of their own, so only a page is suspect.
        suspect = self._on_loopback or _may_be_http_page(method, headers)
        if suspect and not _is_local(headers.get("host", "")):
            raise ApiError(
                403,
                "With no admin key, this route does not answer under a domain name. "
                "Use localhost or the server's IP address, or set BATON_ADMIN_KEY.",
                code="foreign_host",
            )


def _refuse_pages(method: str, headers: Headers) -> None:
    """For a call that needs no key. Other clients may use any name, as proxies and containers do."""
    if _is_cross_origin(headers):
        message = (
            "A page on another origin may not use this server without an API key, "
            "unless --cors-origins lists it."
        )
        raise ApiError(403, message, code="cross_origin")
    if _may_be_http_page(method, headers) and not _is_local(headers.get("host", "")):
        raise ApiError(
            403,
            "Without a key, this server does not answer a browser under a domain name over plain HTTP. "
            "Use localhost, the server's IP address or HTTPS, or an API key.",
            code="foreign_host",
        )


def _may_be_http_page(method: str, headers: Headers) -> bool:
    """A page that came over TLS is not suspect: its browser has checked a certificate for that name."""
    if "origin" in headers or method not in ("GET", "HEAD"):
        return headers.get("origin", "").startswith("http:")
    # A page's GET to its own origin has no Origin, and the page can drop Referer and change User-Agent. It
    # cannot drop Accept-Language. The fetch of Node and Deno sends that too, but with Sec-Fetch-Mode or an
    # offer of Brotli, which no page can set and browsers keep for secure origins.
    return (
        "accept-language" in headers
        and "sec-fetch-mode" not in headers
        and "br" not in headers.get("accept-encoding", "")
    )


def _offered(headers: Headers) -> list[bytes]:
    """Some clients send both headers, one of them with a placeholder."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [digest_of(key.strip()) for key in keys if key.strip()]


def _find(callers: Mapping[bytes, Caller], offered: Sequence[bytes]) -> Caller | None:
    return next(filter(None, map(callers.get, offered)), None)


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set both headers, and no page can. The first is right even if a proxy rewrites the host."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "?").lower()


def _is_local(host: str) -> bool:
    """Whether public DNS has no say over a Host header: an address, or a name with no public domain."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if "." in name and not name.endswith((".localhost", ".internal")):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
