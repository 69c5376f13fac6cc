"""JSON schemas and validators for tool arguments and structured output."""

from __future__ import annotations

import re
import sys
import types
import typing
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from ..exceptions import ModelRetry, UserError
from ..messages.parts import too_deep
from ..messages.record import shortened, to_plain

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MAX_PROBLEMS_REPORTED = 10

decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Shape(Protocol):
    """What some JSON must look like."""

    @property
    def json_schema(self) -> dict[str, Any]: ...

    def validate(self, json: str | bytes) -> Any:
        """The typed value. Raises `ModelRetry` with what is wrong."""


def _invalid(problems: list[tuple[Any, str]]) -> ModelRetry:
    lines = [
        f"- {'.'.join(map(str, path)) or '(top level)'}: {shortened(message, 300)}"
        for path, message in problems[:MAX_PROBLEMS_REPORTED]
    ]
    return ModelRetry("\n".join(["Validation failed:", *lines, "Fix this and try again."]))


def _for_pydantic(annotation: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, Pydantic takes a `TypedDict` only from `typing_extensions`."""
    import typing_extensions

    if typing_extensions.is_typeddict(annotation) and annotation not in within:
        hints = typing.get_type_hints(annotation, include_extras=True)
        fields = {key: _for_pydantic(hint, (*within, annotation)) for key, hint in hints.items()}
        if fields == hints and not typing.is_typeddict(annotation):
            return annotation
        twin = typing.cast(Any, typing_extensions.TypedDict)(annotation.__name__, fields)
        for name in ("__doc__", "__required_keys__", "__optional_keys__", "__pydantic_config__"):
            setattr(twin, name, getattr(annotation, name, {}))
        return twin
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    converted = tuple(_for_pydantic(argument, within) for argument in arguments)
    if converted == arguments:
        return annotation
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[converted[0] if len(converted) == 1 else converted]


class TypeShape:
    """Any type that Pydantic understands."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            return TypeAdapter(
                _for_pydantic(self.annotation) if sys.version_info < (3, 12) else self.annotation
            )
        except PydanticUserError as error:
            raise UserError(f"{self.annotation!r} cannot be read from JSON: {error.message}") from None

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        from pydantic.json_schema import GenerateJsonSchema

        class Untitled(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: object) -> bool:
                return False

        schema = self.adapter.json_schema(schema_generator=Untitled)
        # A recursive type is a bare reference, and providers want to see an object at the top.
        if reference := schema.pop("$ref", None):
            schema = schema["$defs"][reference.rpartition("/")[2]] | schema
        return schema

    @cached_property
    def has_decimals(self) -> bool:
        return "'type': 'decimal'" in repr(self.adapter.core_schema)

    def validate(self, json: str | bytes) -> Any:
        from pydantic_core import ValidationError

        try:
            return self.adapter.validate_json(json)
        except ValidationError as error:
            raise _invalid([(item["loc"], item["msg"]) for item in error.errors()]) from None


class SchemaShape:
    """A JSON schema as it is. Values are plain dicts and lists."""

    def __init__(self, json_schema: dict[str, Any]) -> None:
        self.json_schema = json_schema

    @cached_property
    def validator(self) -> Any:
        import jsonschema
        import referencing

        kind = jsonschema.validators.validator_for(self.json_schema)
        try:
            kind.check_schema(self.json_schema)
        except jsonschema.SchemaError as error:
            raise UserError(f"The JSON schema is not valid at {error.json_path}: {error.message}") from None
        return kind(self.json_schema, registry=referencing.Registry())  # An empty one fetches no URL.

    def validate(self, json: str | bytes) -> Any:
        try:
            value = msgspec.json.decode(json)
            problems = [(item.absolute_path, item.message) for item in self.validator.iter_errors(value)]
        except (msgspec.DecodeError, RecursionError) as error:
            raise _invalid([((), str(error))]) from None
        if problems:
            raise _invalid(problems)
        return value


def with_exact_numbers(json: str, schema: Any, shape: Shape) -> str:
    """Pydantic reads numbers through floats. Where a `Decimal` is wanted, long ones become strings.

    `schema` is the part of the shape's schema that `json` must fit.
    """
    if re.search(r"\d[\d.]{15}", json) and getattr(shape, "has_decimals", False):
        with suppress(ValueError, RecursionError):
            value, root = msgspec.json.Decoder(float_hook=Decimal).decode(json), shape.json_schema
            return to_json(_exact(value, _choices(schema, root), root)).decode()
    return json


def _exact(value: Any, choices: list[dict[str, Any]], root: dict[str, Any]) -> Any:
    def within(item: Any, schemas: Iterable[Any]) -> Any:
        return _exact(item, _choices({"anyOf": [*schemas]}, root), root)

    if isinstance(value, dict):
        return {
            key: within(
                item, (c.get("properties", {}).get(key, c.get("additionalProperties")) for c in choices)
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        items = [each for c in choices for each in (c.get("items"), *c.get("prefixItems", ()))]
        return [within(item, items) for item in value]
    is_wanted = {"number", "string"} <= {str(each.get("type")) for each in choices}
    return float(value) if isinstance(value, Decimal) and not is_wanted else value


def with_json_read(values: dict[str, Any], schema: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """Models often send a list or an object as a string of JSON. Where no string is wanted, read that."""
    for key, value in values.items():
        if type(value) is str and value.lstrip().startswith(("[", "{")):
            wanted = (schema.get("properties") or {}).get(key)
            if not any("string" in each.get("type", "string") for each in _choices(wanted, schema)):
                with suppress(ValueError, RecursionError):
                    read = msgspec.json.decode(with_exact_numbers(value, wanted, shape))
                    values = values if too_deep(read) else values | {key: read}
    return values


def _choices(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """The plain schemas of which a value must fit one. An empty one takes anything."""
    if not isinstance(schema, dict) or depth > 8:
        return [{}]
    if isinstance(reference := schema.get("$ref"), str):
        return _choices(root.get("$defs", {}).get(reference.rpartition("/")[2]), root, depth + 1)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [plain for each in choices for plain in _choices(each, root, depth + 1)]
    return [schema]


def to_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=to_plain)
