"""Reads the file of `--keys-file`. A message names the line, and quotes nothing that could be a key."""

import codecs
import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import read_secret
from orchestrator.config.permissions import require_protected

MAX_BYTES = 1 << 20
_MAX_NAME = 64
_RESERVED_NAME = re.compile(r"admin|\(.*\)")
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,15}([,_][0-9]{3}){0,4}(\.0)?")
_REFERENCE = re.compile(r"\$\{.*\}|\$[A-Z_]+|\{\{.*\}\}|os\.environ/.*")
"""What other tools would fill in. Taken as it stands, it would be a key that anyone can guess."""
_RANGES = {
    "max_requests": range(1, 10**15),
    "tokens_per_minute": range(1, 10**15),
    "priority": range(-(2**31), 2**31),
}
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class NamedKey:
    name: str
    key: str = field(repr=False)
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    priority: int | None = None


_FIELDS = [each.name for each in fields(NamedKey)]


class _Mistake(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_keys_file(path: Path) -> bytes:
    """Raises `ConfigError`."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"the keys file {path} is not a plain file, which the routers could read again")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        require_protected(path, "the keys file")
    except OSError as error:
        raise ConfigError(f"cannot read the keys file {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"the keys file {path} is over the limit of {MAX_BYTES >> 20} MiB")
    return content


def parse_keys(content: bytes, path: Path, taken: Collection[str] = ()) -> list[NamedKey]:
    """`taken` are the names of the keys that come from elsewhere. Raises `ConfigError`."""
    try:
        return _keys(_tree(_text(content)), taken)
    except _Mistake as mistake:
        raise ConfigError(f"the keys file {path}, {mistake}") from None


def _text(content: bytes) -> str:
    """Windows PowerShell writes UTF-16."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _Mistake(line, "this is not UTF-8; save the file as that") from None


def _tree(text: str) -> yaml.Node | None:
    """Nodes know their lines, and keep the spelling of a key such as 007 or 1e5."""
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs.
        text = text.replace("\t", " ")
    loader = None
    try:
        loader = yaml.SafeLoader(text)
        tree: yaml.Node | None = loader.get_single_node()
    except yaml.reader.ReaderError as error:
        raise _Mistake(text.count("\n", 0, error.position) + 1, "remove the control character") from None
    except yaml.MarkedYAMLError as error:
        problem = error.problem or ""
        # These are noticed only after the line that has the mistake.
        late = error.context in ("while scanning a quoted scalar", "while scanning a simple key")
        mark = error.context_mark if late else error.problem_mark
        advice = "use spaces, not tabs" if r"'\t'" in problem else "check the indentation, colons and quotes"
        raise _Mistake(mark.line + 1 if mark else 1, f"this is not valid YAML; {advice}") from None
    except (RecursionError, ValueError, OverflowError):
        line = loader.line + 1 if loader else 1
        raise _Mistake(line, "this is not valid YAML; check the brackets and backslashes") from None
    return tree


def _keys(tree: yaml.Node | None, taken: Collection[str]) -> list[NamedKey]:
    entries = _mapping(tree, ["keys"]).get("keys") if isinstance(tree, yaml.MappingNode) else None
    if not isinstance(entries, yaml.SequenceNode):
        line = _line(found) if (found := entries or tree) else 1
        raise _Mistake(
            line, "write `keys:` with a list of `- name:` and `key:` under it, or `keys: []` for none"
        )
    keys, lines = [], dict[tuple[str, str], int]()
    for entry in entries.value:
        values = _mapping(entry, _FIELDS)
        if missing := [name for name in ("name", "key") if name not in values]:
            raise _Mistake(
                _line(entry), f"this entry needs a {missing[0]}; if it has one, put that in quotes"
            )
        key = NamedKey(**{name: _value(name, node) for name, node in values.items()})
        if key.name in taken:
            raise _Mistake(_line(values["name"]), "a key of --api-keys has this name; choose another")
        for name, value in (("name", key.name), ("key", key.key)):
            if (name, value) in lines:
                raise _Mistake(_line(values[name]), f"line {lines[name, value]} has the same {name}")
            lines[name, value] = _line(values[name])
        keys.append(key)
    return keys


def _mapping(node: yaml.Node, known: list[str]) -> dict[str, yaml.Node]:
    """Without those that are null."""
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(_line(node), "an entry must have `name:` and `key:`")
    seen = set()
    for name, _ in node.value:
        if name.tag != _MERGE:
            if (spelled := _field(name, known)) in seen:
                raise _Mistake(
                    _line(name), f"{spelled} is given twice; keep one, or begin a new entry with `-`"
                )
            seen.add(spelled)
    try:
        SafeConstructor().flatten_mapping(node)
    except (yaml.YAMLError, RecursionError):
        raise _Mistake(_line(node), "`<<` must name an earlier entry") from None
    values = {_field(name, known): value for name, value in node.value}
    node.value = list(
        {name.value: (name, value) for name, value in node.value}.values()
    )  # For the next `<<`.
    return {name: value for name, value in values.items() if value.tag != _NULL}


def _field(node: yaml.Node, known: list[str]) -> str:
    name = node.value.replace("-", "_") if isinstance(node, yaml.ScalarNode) else ""
    if name not in known:
        near = difflib.get_close_matches(name[:_MAX_NAME].lower(), known, n=1)
        hint = f"did you mean {near[0]}?" if near else f"use {', '.join(known)}"
        raise _Mistake(_line(node), f"there is no such field here; {hint}")
    return str(name)


def _value(name: str, node: yaml.Node) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(_line(node), f"{name} must be one value; if it is, put it in quotes")
    text = node.value.strip()
    if name == "key":
        if _REFERENCE.fullmatch(text) or (text and node.tag.startswith("!")):
            raise _Mistake(_line(node), "variables and tags are not filled in; write the key itself")
        try:
            return read_secret(text, many=False)
        except ValueError:
            problem = "the key must be printable ASCII with no spaces; look for a typographic quote or dash"
            raise _Mistake(_line(node), problem if text else "the key is empty") from None
    if name == "name":
        if not 0 < len(text) <= _MAX_NAME or not text.isprintable():
            raise _Mistake(_line(node), f"the name must be 1 to {_MAX_NAME} printable characters")
        if _RESERVED_NAME.fullmatch(text):
            raise _Mistake(_line(node), "`admin` and names in brackets are Baton's own; choose another")
        return text
    if _WHOLE_NUMBER.fullmatch(text) and (number := int(float(re.sub("[,_]", "", text)))) in _RANGES[name]:
        return number
    wanted = (
        "a whole number of 32 bits"
        if name == "priority"
        else "a whole number above 0; leave it out for no limit"
    )
    raise _Mistake(_line(node), f"{name} must be {wanted}")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
