"""Refuses settings and secrets that another user of this host could change."""

from pathlib import Path

from orchestrator.config.errors import ConfigError
from workers.permissions import exposure


def require_protected(path: Path, purpose: str) -> None:
    """Raises `ConfigError`."""
    if reason := exposure(path):
        raise ConfigError(f"another user could change {purpose} {path}: {reason}")
