"""How bodies are validated: strict types, null as absent, and errors that name their field.

The entries of a history are `TypedDict`s inside a body's model. There may be thousands, and pydantic
validates one in a quarter of an `Object`'s time.

A `Literal` that has a default also lists "", which clients in Go write for a field that they do not set.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest

T = TypeVar("T")

UNSUPPORTED_VALUE = "unsupported_value"
_UNSUPPORTED_PARAMETER = "unsupported_parameter"
_LEAVE_OUT = "is not supported. Leave it out"
_VARIANT = "\0"
"""Marks the steps in an error's location that name a union's variant, and so no field."""
_JSON_TYPES = {str: "a string", list: "an array", dict: "an object"}
_PROBLEMS = {
    "missing": "is required",
    "string_type": "must be a string",
    "bool_type": "must be true or false",
    "int_type": "must be an integer",
    "list_type": "must be an array",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "string_too_short": "must not be empty",
    "string_too_long": "may have at most {max_length} characters",
    "too_short": "must not be empty",
}


class Object(BaseModel):
    """A JSON object in a request. Null counts as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @staticmethod
    def _drop_nulls(sent: Any) -> Any:
        if type(sent) is dict and None in sent.values():
            return {key: value for key, value in sent.items() if value is not None}
        return sent


class Verbatim(Object):
    """An object that is also passed on, so it keeps its unknown fields and their order in `sent`."""

    sent: SkipJsonSchema[Any]

    @model_validator(mode="before")
    @staticmethod
    def _drop_nulls(sent: Any) -> Any:
        if type(sent) is not dict:
            return sent
        given = {key: value for key, value in sent.items() if value is not None}
        return {**given, "sent": given}


def _array(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    return core_schema.list_schema(handler.generate_schema(get_args(source)[0]), fail_fast=True)


Array = Annotated[Sequence[T], GetPydanticSchema(_array)]
"""Validation stops at the first bad item, so a million of them cost no more than one."""
Maybe = Annotated[T | None, Field(default=None)]
"""A `TypedDict`'s optional field. It reads as None when absent."""
Needed = Annotated[
    T, BeforeValidator(lambda sent: {} if sent is None else sent), Field(default=None, validate_default=True)
]
"""An object that reads as empty when absent, so that the error names the field that it must have."""


def integer(low: int | None = None, high: int | None = None) -> GetPydanticSchema:
    """JSON has one kind of number, so 1.0 counts."""

    def whole(value: Any) -> Any:
        return int(value) if type(value) is float and value.is_integer() else value

    schema = core_schema.no_info_before_validator_function(whole, core_schema.int_schema(ge=low, le=high))
    return GetPydanticSchema(lambda *_: schema)


def number(low: float, high: float) -> GetPydanticSchema:
    schema = core_schema.float_schema(ge=low, le=high)
    return GetPydanticSchema(lambda *_: _explained(schema, f"must be a number from {low:g} to {high:g}"))


def explained(problem: str) -> GetPydanticSchema:
    """Whatever is wrong inside the field, the error names the field itself and says `problem`."""
    return GetPydanticSchema(lambda source, handler: _explained(handler(source), problem))


def _explained(schema: CoreSchema, problem: str) -> CoreSchema:
    return core_schema.custom_error_schema(schema, "invalid", custom_error_message=problem)


def unsupported(neutral: Any = None, problem: str = _LEAVE_OUT) -> GetPydanticSchema:
    """A field that cannot be honoured is refused, unless it has the value that asks for nothing."""

    def check(value: Any) -> None:
        if value not in (None, neutral):
            raise PydanticCustomError(_UNSUPPORTED_PARAMETER, problem)

    return GetPydanticSchema(
        lambda *_: core_schema.no_info_plain_validator_function(check),
        lambda *_: {"enum": [None] if neutral is None else [None, neutral], "description": "Not supported."},
    )


def variant_tag(name: object) -> str:
    return f"{_VARIANT}{name}"


@dataclass(frozen=True)
class OneOf:
    """A union that validates only the variant that was meant, so that an error is about that variant.

    The JSON type chooses it. Among objects, the `Literal` field `key` does. One may give it a default.
    """

    key: str = ""
    advice: str = ""
    """For a `key` that no variant has. By default, the values that they have."""
    other: Any = None
    """The variant for an object whose `key` is a string that no variant has, which is otherwise refused."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        key = self.key
        variants = {variant_tag(index): variant for index, variant in enumerate(get_args(source) or [source])}
        tags = {case: tag for tag, variant in variants.items() for case in self._cases(variant)}
        other = None if self.other is None else variant_tag("other")
        if other:
            variants[other] = self.other

        def pick(value: Any) -> str | None:
            if not key or type(value) is not dict:
                return tags.get(type(value))
            kind = value.get(key)
            if type(kind) is str:
                return tags.get(kind, other)
            return tags.get(None) if kind is None else None

        kinds = " or ".join(case for case in tags if case and isinstance(case, str))
        types = " or ".join(name for case, name in _JSON_TYPES.items() if case in tags)
        return core_schema.tagged_union_schema(
            {tag: handler.generate_schema(variant) for tag, variant in variants.items()},
            pick,
            custom_error_type="unknown_kind" if key else "invalid",
            custom_error_message=(self.advice or f"Use {kinds}") if key else f"must be {types}",
            custom_error_context={"key": key},
        )

    def _cases(self, variant: Any) -> Sequence[object]:
        if variant is str or get_origin(variant) is Literal:
            return [str]
        if get_origin(variant) is Annotated:  # An `Array`.
            return [list]
        if not self.key:
            return [dict]
        if not issubclass(variant, Object):
            return get_args(get_type_hints(variant)[self.key])
        field = variant.model_fields[self.key]
        return [*get_args(field.annotation), *([] if field.is_required() else [None])]


def validate(schema: TypeAdapter[T], sent: Mapping[str, Any], settings: ApiSettings | None = None) -> T:
    """Raises `InvalidRequest`, for the first field that is wrong. `settings` has the operator's defaults."""
    try:
        return schema.validate_python(sent, context=settings)
    except ValidationError as errors:
        raise _refusal(errors.errors(include_url=False)[0]) from None


def invalid(param: str, problem: str, code: str | None = None) -> InvalidRequest:
    return InvalidRequest(f"`{param}` {problem}.", param=param, code=code)


def not_supported(param: str) -> InvalidRequest:
    """As `unsupported`, for a field whose harmless value depends on other fields."""
    return invalid(param, _LEAVE_OUT, _UNSUPPORTED_PARAMETER)


def _refusal(error: ErrorDetails) -> InvalidRequest:
    steps = [step for step in error["loc"] if not str(step).startswith(_VARIANT)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "unknown_kind":
        if not isinstance(value, dict):
            return invalid(param, _PROBLEMS["dict_type"])
        return _unknown_value(f"{param}.{context['key']}", value.get(context["key"]), error["msg"])
    if kind == "literal_error":
        allowed = filter(None, re.findall("'(.*?)'", context["expected"]))
        return _unknown_value(param, value, f"Use {' or '.join(allowed)}")
    if value is None and isinstance(steps[-1], str):
        kind = "missing"
    problem = _PROBLEMS[kind].format(**context) if kind in _PROBLEMS else error["msg"]
    return invalid(param, problem, kind if kind == _UNSUPPORTED_PARAMETER else None)


def _unknown_value(param: str, value: object, advice: str) -> InvalidRequest:
    if not isinstance(value, str):
        return invalid(param, _PROBLEMS["missing" if value is None else "string_type"])
    return invalid(param, f"is {value[:64]!r}, which is not supported. {advice}", UNSUPPORTED_VALUE)
