"""A replica's log. Ray passes its standard error to a file, the terminal and the dashboard."""

import logging

_PACKAGES = ("orchestrator", "workers", "transfer")


def show_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for logger in map(logging.getLogger, _PACKAGES):
        logger.handlers = [handler]
        logger.propagate = False
    set_log_level(level)


def set_log_level(level: str) -> None:
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
