"""The settings that hold several values: model aliases, and the origins that may use the API."""

import re
from typing import Any

LISTS = ("model_alias", "cors_origins")
ANY_ORIGIN = "*"

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def read_list(value: Any) -> tuple[str, ...]:
    """Of a text or a list of texts, each of which may join several by commas. Raises `ValueError`."""
    texts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("it must be text or a list of texts; in YAML, put each in quotes")
    return tuple(item.strip() for text in texts for item in text.split(",") if item.strip())


def read_origin(text: str) -> str:
    """As a browser writes it in the `Origin` header. Raises `ValueError`."""
    if text == ANY_ORIGIN:
        return text
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(
            f"{text!r} is not an origin; write each in ASCII with no path or wildcard, "
            "such as https://chat.example.com or http://localhost:3000"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")
