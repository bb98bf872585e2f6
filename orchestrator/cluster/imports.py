"""Imports large packages without the garbage collector, which would take a quarter of the time."""

import gc
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """What exists by its end is never scanned again, which also keeps it shared with forks."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
