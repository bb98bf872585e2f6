"""The API keys that are valid now: those of the settings, and those of the keys file as it changes."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from orchestrator.api import metrics
from orchestrator.api.keys.caller import Caller, digest_of
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import ConfigError
from orchestrator.config.keys_file import parse_keys, read_keys_file

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Keyring:
    def __init__(self, settings: ApiSettings) -> None:
        """Blocks. Raises `ConfigError`."""
        self.required = bool(settings.api_keys or settings.keys_file)
        """Whether the API needs a key. A file without any closes it."""
        listed = [Caller(f"key-{n}", digest_of(key)) for n, key in enumerate(settings.api_keys, 1)]
        self._listed = {caller.digest: caller for caller in reversed(listed)}
        self.callers: Mapping[bytes, Caller] = self._listed
        """By digest."""
        self._path = Path(settings.keys_file).expanduser() if settings.keys_file else None
        if self._path:
            content = read_keys_file(self._path)
            self.callers = self._parse(self._path, content)
            self._seen: bytes | str = content
            """The file's content at the last look, or why it could not be read."""
            self._judged: bytes | str = content

    async def follow(self) -> None:
        while self._path:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.refresh)

    def refresh(self) -> None:
        """Blocks. A change must be there at two looks in a row, since half a file may be valid too."""
        assert self._path
        before = self._seen
        try:
            self._seen = read_keys_file(self._path)
        except ConfigError as error:
            self._seen = str(error)
        if self._seen != before or self._seen == self._judged:
            return
        self._judged = self._seen
        try:
            if isinstance(self._seen, str):
                raise ConfigError(self._seen)
            callers = self._parse(self._path, self._seen)
        except ConfigError as error:
            log.error("Keeping the last keys, and no new router can start until this is corrected: %s", error)
            metrics.KEYS_FILE_BROKEN.set(1)
        else:
            log.info("Read the keys file again: %s", _changes(self.callers, callers))
            self.callers = callers
            metrics.KEYS_FILE_BROKEN.set(0)

    def _parse(self, path: Path, content: bytes) -> dict[bytes, Caller]:
        """A key that is in the settings too gets the file's name and limits."""
        keys = parse_keys(content, path, {caller.tenant for caller in self._listed.values()})
        named = (
            Caller(each.name, digest_of(each.key), each.max_requests, each.tokens_per_minute, each.priority)
            for each in keys
        )
        return self._listed | {caller.digest: caller for caller in named}


def _changes(before: Mapping[bytes, Caller], after: Mapping[bytes, Caller]) -> str:
    old, new = ({caller.tenant: caller for caller in each.values()} for each in (before, after))
    changes = {
        "added": new.keys() - old.keys(),
        "changed": {name for name in new.keys() & old.keys() if new[name] != old[name]},
        "removed": old.keys() - new.keys(),
    }
    return (
        "; ".join(f"{verb} {sorted(names)}" for verb, names in changes.items() if names) or "no key changed"
    )
