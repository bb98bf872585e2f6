"""Typed reading of a JSON object. Null counts as absent, and every error names its field."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

from orchestrator.config.errors import InvalidRequest

T = TypeVar("T")

_KINDS = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequest(f"`{path}` must be an object.", param=path)
        self.raw: dict[str, Any] = value
        self._path = path

    def path(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def has(self, key: str) -> bool:
        return self.raw.get(key) is not None

    def fail(self, key: str, problem: str, code: str | None = None) -> NoReturn:
        raise InvalidRequest(f"`{self.path(key)}` {problem}.", param=self.path(key), code=code)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.raw.get(key)
        if value is not None and not isinstance(value, kind):
            self.fail(key, f"must be {_KINDS[kind]}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            self.fail(key, "is required")
        return value

    def text(self, key: str) -> str:
        return self.get(key, str) or ""

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, bool)
        return default if value is None else value

    def integer(self, key: str, low: int | None = None, high: int | None = None) -> int | None:
        value = self.raw.get(key)
        if value is None:
            return None
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int:
            self.fail(key, "must be an integer")
        if low is not None and value < low:
            self.fail(key, f"must be at least {low}")
        if high is not None and value > high:
            self.fail(key, f"must be at most {high}")
        return value

    def number(self, key: str, default: float, low: float, high: float) -> float:
        value = self.raw.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not low <= value <= high:
            self.fail(key, f"must be a number from {low:g} to {high:g}")
        return float(value)

    def one_of(self, key: str, allowed: Collection[str], default: str | None = None) -> str:
        """Without a default, the field is required. Clients in Go write "" for one that they do not set."""
        value = self.require(key, str) if default is None else self.text(key) or default
        if value not in allowed:
            self.fail(
                key,
                f"is {value[:64]!r}, which is not supported. Use {' or '.join(allowed)}",
                "unsupported_value",
            )
        return value

    def child(self, key: str) -> "Fields":
        """An absent object reads as an empty one."""
        return Fields(self.raw[key] if self.has(key) else {}, self.path(key))

    def children(self, key: str) -> list["Fields"]:
        path = self.path(key)
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(self.get(key, list) or ())]

    def refuse(self, harmless: Mapping[str, Any]) -> None:
        """Refuse the fields that cannot be honoured, unless they have the value that asks for nothing."""
        for key, neutral in harmless.items():
            if self.raw.get(key) not in (None, neutral):
                self.fail(key, "is not supported. Leave it out", "unsupported_parameter")
