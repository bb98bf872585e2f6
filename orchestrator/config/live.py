"""The settings that a running deployment can change, with no replica restarted."""

from collections.abc import Mapping
from typing import Any

from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import SECRETS
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args

LIVE = frozenset(
    {
        "served_model_name",
        "model_alias",
        "profile",
        "tool_format",
        "default_thinking",
        "default_effort",
        "checkpoint_sampling",
        "cors_origins",
        "max_requests",
        "max_body_bytes",
        "max_json_depth",
        "log_raw_output",
        "replacement_seconds",
        "missed_polls",
        "planner_gpus",
        "target_first_token_seconds",
        "target_token_gap_seconds",
        "log_level",
        "handoff",
        "min_handoff_tokens",
        "hang_seconds",
    }
)


def with_changes(config: Config, changes: Any) -> Config:
    """`changes` has keys of the config file. Raises `ConfigError`."""
    if not isinstance(changes, Mapping):
        raise ConfigError("the router's user_config must hold lines of the form `key: value`")
    spelled = {str(key).replace("-", "_"): value for key, value in changes.items()}
    if fixed := sorted(spelled.keys() & Config.model_fields.keys() - LIVE):
        raise ConfigError(
            f"{' and '.join(fixed)} cannot change in running replicas; move that to the application's args"
        )
    if not spelled:
        return config
    given = config.model_dump(exclude_unset=True, exclude=set(SECRETS)) | spelled
    checked = config_from_args(given, "the router's user_config")
    return config.model_copy(update={key: getattr(checked, key) for key in spelled})


def changes_between(running: Config, wanted: Config) -> dict[str, Any]:
    """For `with_changes`. Raises `ConfigError` if any of them needs more than that."""
    differing = {key for key in Config.model_fields if getattr(running, key) != getattr(wanted, key)}
    if sizes := sorted(differing & {"prefill", "decode"}):
        raise ConfigError(f"{' and '.join(sizes)} changed; undo that, and use `baton scale`")
    if fixed := sorted(differing - LIVE):
        raise ConfigError(f"{' and '.join(fixed)} changed, which needs a restart")
    return wanted.model_dump(mode="json", include=differing)
