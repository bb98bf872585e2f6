"""Reads the settings from flags, then `BATON_*` variables, then a YAML file."""

import difflib
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import SECRETS
from orchestrator.config.other_servers import advice_for
from orchestrator.config.permissions import require_protected
from orchestrator.config.settings import PREFIX, Config

# Kubernetes gives each pod variables for every Service, such as BATON_SERVICE_HOST for one named baton.
_SERVICE_NAME = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://.*")

Layer = dict[str, tuple[Any, str]]
"""For each setting, its value and the words that tell the user where it came from."""


def load_config(flags: Mapping[str, Any], environ: Mapping[str, str], file: Path | None = None) -> Config:
    """Merge the three sources. A flag that is None was not given."""
    named = file or environ.get(f"{PREFIX}CONFIG", "").strip()
    given = {key: (value, flag(key)) for key, value in flags.items() if value is not None}
    return _validate((_read_file(Path(named)) if named else {}) | _read_variables(environ) | given)


def config_from_args(args: Mapping[str, Any], source: str = "the application's args") -> Config:
    """The config in the `args` of a Serve application, whose keys are those of the file."""
    layer = _read_keys(list(args.items()), source)
    for key in SECRETS:
        if key in layer:
            raise ConfigError(
                f"{key} is in {source}, which Ray's dashboard shows; "
                f"set {PREFIX}{key.upper()} on every node instead"
            )
    return _validate(layer)


def with_secrets(config: Config, environ: Mapping[str, str]) -> Config:
    """Takes the secrets that are not set from a replica's variables. Raises `ConfigError`."""
    names = {PREFIX + key.upper() for key in SECRETS if getattr(config, key) is None}
    found = load_config({}, {name: environ[name] for name in names & environ.keys()})
    return config.model_copy(update={key: getattr(found, key) for key in found.model_fields_set})


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _validate(layer: Layer) -> Config:
    try:
        return Config(**{key: value for key, (value, _) in layer.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["loc"]:
            value, origin = layer[key := str(fault["loc"][0])]
            shown = "unusable" if key in SECRETS else repr(value)
            reason = f"{origin} is {shown}: {reason[0].lower()}{reason[1:]}"
        raise ConfigError(reason) from None


def _read_variables(environ: Mapping[str, str]) -> Layer:
    known = {PREFIX + key.upper(): key for key in Config.model_fields}
    layer: Layer = {}
    for name, value in environ.items():
        injected = _SERVICE_NAME.fullmatch(name) or _SERVICE_VALUE.fullmatch(value)
        if not name.startswith(PREFIX) or name == f"{PREFIX}CONFIG" or injected or not value.strip():
            continue
        if name not in known:
            near = _nearest(name.removeprefix(PREFIX).lower())
            hint = f"did you mean {PREFIX}{near.upper()}?" if near else "unset it"
            raise ConfigError(f"the variable {name} is not a setting; {hint}")
        layer[known[name]] = (value.strip(), name)
    return layer


def _read_file(path: Path) -> Layer:
    try:
        content = path.expanduser().read_bytes()
        document, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the text, which may hold a key.
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = re.sub(r""" ?(['"]).{9,}\1""", "", error.problem or "")
        raise ConfigError(f"{path} is not valid YAML{place}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    require_protected(path, "the config file")
    if document is None or tree is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold lines of the form `key: value`")
    # Loading keeps only the last of two equal keys, so take the keys from the syntax tree.
    items = [(key.value, _as_meant(key.value, document.get(key.value), node)) for key, node in tree.value]
    return _read_keys(items, str(path))


def _as_meant(key: str, value: Any, node: yaml.Node) -> Any:
    """A name keeps its spelling: YAML reads 3.10 as 3.1, and 0731 as 473."""
    field = Config.model_fields.get(key.replace("-", "_"))
    is_text = field is not None and field.annotation in (str, str | None)
    return node.value if is_text and type(value) in (int, float, date) else value


def _read_keys(items: list[tuple[str, Any]], source: str) -> Layer:
    layer: Layer = {}
    for spelled, value in items:
        key = spelled.replace("-", "_")
        if key not in Config.model_fields:
            near = _nearest(key.lower())
            hint = f"did you mean {near}?" if near else "`baton serve --help` lists them"
            raise ConfigError(f"{spelled!r} in {source} is not a setting; {advice_for(key) or hint}")
        if key in layer:
            raise ConfigError(f"{key} is set twice in {source}; keep one")
        layer[key] = (value, f"{spelled} in {source}")
    return {key: entry for key, entry in layer.items() if entry[0] is not None}


def _nearest(key: str) -> str | None:
    return next(iter(difflib.get_close_matches(key, Config.model_fields, n=1)), None)
