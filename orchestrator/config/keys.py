"""The settings that are secrets. No message here quotes a value."""

import re
from typing import Any

from pydantic import SecretStr

SECRETS = ("api_keys", "admin_key", "cluster_token")

_FITS_A_HEADER = re.compile(r"[!-~]+")


def read_secret(value: Any, *, many: bool) -> str | None:
    """One secret or, with `many`, several joined by commas. Raises `ValueError`."""
    if value is None:
        return None
    value = reveal(value) if isinstance(value, SecretStr) else value
    parts = value if many and isinstance(value, list) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("it must be text; in YAML, put it in quotes")
    # A secret often comes from a file, with that file's byte-order mark and line ends.
    text = ",".join(parts).removeprefix("\ufeff")
    keys = [key.strip() for key in (re.split(r"[,\n]", text) if many else [text]) if key.strip()]
    if not keys:
        raise ValueError("it is empty; give a value or leave the setting out")
    if not all(map(_FITS_A_HEADER.fullmatch, keys)):
        raise ValueError("use only printable ASCII characters, and no spaces")
    return ",".join(keys)


def reveal(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""
