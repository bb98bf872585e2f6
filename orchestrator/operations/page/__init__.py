"""The status page. It is one document, so that it needs no route that a proxy or a key could block."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

_SCRIPTS = ("dom.js", "format.js", "server.js", "chart.js", "history.js", "tables.js", "pools.js", "main.js")
"""They share one scope, and each uses only those before it."""


@cache
def assemble() -> tuple[str, str]:
    """The HTML, and its Content-Security-Policy: nothing else loads or runs, and no page may frame it."""
    style, script = _read("style.css"), "\n".join(map(_read, _SCRIPTS))
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
