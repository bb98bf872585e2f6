"""What differs between the releases of DeepSeek's prompt, and which one a checkpoint takes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.chat.conversation import Effort
from orchestrator.chat.deepseek import wording
from orchestrator.chat.tool_formats.dsml import dialects
from workers.checkpoint.files import Checkpoint, CheckpointError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profile:
    name: str
    release: str
    """As a user would know it."""
    dialect: dialects.Dialect
    tools: tuple[str, str]
    """The instructions before and after the tool definitions."""
    efforts: Mapping[Effort, str]
    """The paragraph for each effort that has one."""
    any_json: str = wording.ANY_JSON
    system: str = ""
    """The marker that opens a system turn."""
    reminder: str = wording.REMINDER
    """Without a marker of its own, a reminder is a system message."""
    results_as_user: bool = True
    """Tool results are part of a user turn. Otherwise they interrupt the assistant's."""
    tools_keep_reasoning: bool = True


V32 = Profile(
    "v32",
    "V3.2",
    dialects.V32,
    wording.v32_tools(dialects.V32),
    efforts={},
    reminder="",
    results_as_user=False,
    tools_keep_reasoning=False,
)
V4 = Profile(
    "v4",
    "April's release",
    dialects.V4,
    wording.v4_tools(dialects.V4),
    efforts={"max": wording.ABSOLUTE_EFFORT},
    any_json=wording.V4_ANY_JSON,
)
V4_0731 = replace(
    V4,
    name="v4-0731",
    release="the 0731 release",
    efforts={"high": wording.ABSOLUTE_EFFORT, "max": wording.BEYOND_EFFORT},
)
V41 = Profile(
    "v41",
    "V4.1",
    dialects.V41,
    wording.v4_tools(dialects.V41),
    efforts={
        "low": wording.numeric_effort(50),
        "high": wording.numeric_effort(75),
        "max": wording.numeric_effort(100),
    },
    system=wording.SYSTEM,
)

PROFILES = {profile.name: profile for profile in (V32, V4, V4_0731, V41)}

_ARCHITECTURES = {"deepseek_v32": [V32], "deepseek_v4": [V4_0731, V4], "deepseek_v41": [V41]}
"""The profiles of each `model_type`, newest first."""


def choose_profile(checkpoint: Checkpoint, name: str | None) -> Profile | None:
    """The named profile, or else the checkpoint's: None if that is not one of DeepSeek's.

    Logs the choice. Raises `CheckpointError` rather than guess, since every prompt would then be wrong.
    """
    candidates = _ARCHITECTURES.get(checkpoint.model_type, [])
    told = _told(checkpoint, candidates)
    if name is not None:
        if name not in PROFILES:
            raise CheckpointError(f"There is no prompt profile {name!r}. Use one of: {', '.join(PROFILES)}.")
        if told is not None and told.name != name:
            log.warning("Prompt profile %s, as configured, although the checkpoint is %s.", name, told.name)
        else:
            log.info("Prompt profile %s, as configured.", name)
        return PROFILES[name]
    if told is not None:
        log.info("Prompt profile %s, from the checkpoint.", told.name)
        return told
    if not candidates:
        return None
    choices = " or ".join(f"--profile {profile.name} ({profile.release})" for profile in candidates)
    raise CheckpointError(
        f"{checkpoint.name} does not tell which release of {checkpoint.model_type} it is, and each has a "
        f"prompt of its own. Pass {choices}, or set `profile` in the config."
    )


def _told(checkpoint: Checkpoint, candidates: list[Profile]) -> Profile | None:
    # Random weights were trained on no prompt, so Baton's own tiny models take the newest.
    if len(candidates) == 1 or (candidates and checkpoint.config.get("baton_tiny_model")):
        return candidates[0]
    # Releases of one architecture differ in the effort paragraphs of the encoder that they ship. A newer
    # one holds the older one's too. The encoder is read as text, never run.
    source = b"".join(path.read_bytes() for path in checkpoint.path.glob("encoding/encoding*.py"))
    for profile in candidates:
        opening_words = " ".join(profile.efforts["max"].split()[:4])
        if opening_words.encode() in source:
            return profile
    return None
