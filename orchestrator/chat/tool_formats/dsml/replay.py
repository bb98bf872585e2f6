"""Moved to `tool_formats/recording.py`."""

from orchestrator.chat.tool_formats.recording import Recording

__all__ = ["Recording"]
