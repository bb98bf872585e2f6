"""Limits the values in a JSON text before it is parsed, since the parser holds the GIL from start to end."""

import json

from orchestrator.config.errors import InvalidRequest

MAX_VALUES = 2_000_000
MAX_NON_INTEGERS = 500_000
"""Keys count too. These cost several times what a token id does, in time and in memory."""
MAX_DIGITS = 500
"""Converting an integer takes time quadratic in its length."""
_SLICE_BYTES = 128 * 1024
"""Other threads run between two slices."""
_CLASSES = bytes.maketrans(b"123456789{Ee", b"000000000[..")


def check_values(raw: bytes) -> None:
    """Raises `InvalidRequest`, or `ValueError` for a text that is in no encoding of JSON."""
    if len(raw) <= 2 * MAX_NON_INTEGERS:
        return  # Too short to be costly.
    if not (encoding := json.detect_encoding(raw)).startswith("utf-8"):
        raw = raw.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    values = non_integers = quotes = 0
    escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        text = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2]).translate(_CLASSES)
        quotes += len(pieces) - 1
        values += outside.count(b",")
        non_integers += outside.count(b"[") + outside.count(b".")
        if non_integers + quotes // 2 > MAX_NON_INTEGERS:
            raise InvalidRequest(
                f"The body is over the limit of {MAX_NON_INTEGERS:,} keys and values other than integers. "
                "Send fewer."
            )
        if values >= MAX_VALUES:
            raise InvalidRequest(f"The body is over the limit of {MAX_VALUES:,} values. Send fewer.")
        if b"0" * (MAX_DIGITS + 1) in outside:
            raise InvalidRequest(f"The body has a number of over {MAX_DIGITS} digits. Send it as a string.")
