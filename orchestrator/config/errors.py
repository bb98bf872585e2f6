"""The errors that any layer may raise, for a user to read."""


class ConfigError(Exception):
    """The settings cannot be used. The message is one line that says which, and why."""


class InvalidRequest(Exception):
    """The caller's fault. Each API wraps it in its own error shape, with status 400."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
