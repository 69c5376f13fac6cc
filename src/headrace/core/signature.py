"""What a user's function takes, read from its signature and its docstring."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, Literal, NotRequired

import msgspec

from ..exceptions import UserError
from .context import RunContext
from .schema import TypeShape, decode_fields

# Where a docstring describes the parameters, in the Google, NumPy and Sphinx styles.
_PARAMETER_SECTIONS = re.compile(
    r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n(?=[ \t]))*"
    r"|^Parameters\n-+\n(?:(?!.*\n-+\n)(?:\w+(?: ?:.*)?|[ \t].*)\n|\n(?=[ \t]))*"
    r"|^:(?:param|type) .*\n(?:[ \t].*\n)*",
    re.M,
)


def _source(function: Callable[..., Any]) -> Any:
    """The plain function behind a partial, a callable object or a decorator."""
    while isinstance(function, partial):
        function = function.func
    return inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)


def _evaluated(function: Callable[..., Any], annotations: dict[str, Any]) -> dict[str, Any]:
    holder = types.SimpleNamespace(__annotations__=annotations)
    return typing.get_type_hints(holder, getattr(_source(function), "__globals__", {}), include_extras=True)


def choices_of(annotation: Any) -> list[Any]:
    """The members of a union, with aliases and `Annotated` taken off."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union, Annotated):
        return [
            each for one in (arguments[:1] if origin is Annotated else arguments) for each in choices_of(one)
        ]
    return choices_of(annotation.__value__) if type(annotation).__name__ == "TypeAliasType" else [annotation]


def _first_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    return next(iter(inspect.signature(function).parameters.values()), None)


def _context_type(function: Callable[..., Any]) -> Any:
    """The `RunContext` that the first parameter is, by its annotation or by the name `ctx`. Or None."""
    if (first := _first_parameter(function)) is None or first.kind is first.KEYWORD_ONLY:
        return None
    if (annotation := first.annotation) is first.empty:
        return RunContext if first.name == "ctx" else None
    try:
        annotation = _evaluated(function, {"": annotation})[""] if isinstance(annotation, str) else annotation
    except (NameError, TypeError, AttributeError):  # It is imported only for type checkers, or is local.
        return RunContext if re.match(r"['\"]?(\w+\.|Optional\[)*RunContext\b", annotation) else None
    return next(
        (each for each in choices_of(annotation) if (typing.get_origin(each) or each) is RunContext), None
    )


def takes_context(function: Callable[..., Any]) -> bool:
    return _context_type(function) is not None


def deps_type_of(function: Callable[..., Any]) -> Any:
    """The `T` of its `RunContext[T]`."""
    return next(iter(typing.get_args(_context_type(function))), Any)


def first_parameter_is_typed(function: Callable[..., Any]) -> bool:
    first = _first_parameter(function)
    return first is None or first.annotation not in (first.empty, Any, "Any", object)


def with_context(function: Callable[..., Any], ctx: object, *args: object) -> Any:
    """Call a user's function, with the context first if it has a place for that."""
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return function(ctx, *args)
    except ValueError:  # A built-in such as `str.strip`.
        return function(*args)
    return function(ctx, *args) if takes_context(function) else function(*args)


def _unpacked(function: Callable[..., Any], rest: inspect.Parameter) -> list[inspect.Parameter]:
    """The parameters that `**rest: Unpack[SomeTypedDict]` stands for."""
    if "Unpack" not in str(typing.get_origin(rest.annotation) or rest.annotation):
        return []
    (fields,) = typing.get_args(_evaluated(function, {"": rest.annotation})[""])
    return [
        inspect.Parameter(name, rest.KEYWORD_ONLY, annotation=kind).replace(
            default=rest.empty if name in fields.__required_keys__ else None
        )
        for name, kind in typing.get_type_hints(fields).items()
    ]


def _is_plain(annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (list, types.UnionType, typing.Union):
        return all(map(_is_plain, typing.get_args(annotation)))
    if origin is Literal:
        return all(type(choice) is str for choice in typing.get_args(annotation))
    return annotation in (str, int, float, bool, types.NoneType)


def _docstring(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    texts = [function.__doc__, _source(function).__doc__ or inspect.getdoc(function)]
    return "\n\n".join(dict.fromkeys(inspect.cleandoc(text) for text in texts if text))


class SignatureShape:
    """The parameters of a function, described by its docstring. Values are keyword arguments."""

    def __init__(self, function: Callable[..., Any], skip_first: bool, rename: Mapping[str, str]) -> None:
        self._function = function
        self._name = _source(function).__name__
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = list(inspect.signature(function).parameters.values())[skip_first:]
        rest = next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)
        if spelt_out := rest and _unpacked(function, rest):
            parameters += spelt_out
        self._open_ended = bool(rest) and not spelt_out
        self._parameters = {
            rename.get(p.name, p.name): p
            for p in parameters
            if p.kind is not p.VAR_KEYWORD and p.name not in bound
        }
        self.positional = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
        if unnamed := [p.name for p in parameters if p.kind is p.VAR_POSITIONAL]:
            raise UserError(
                f"{self._name}: a model cannot pass *{unnamed[0]}. Take a list instead, "
                "or, if this is a decorator's function, add functools.wraps to it."
            )

    @cached_property
    def _docs(self) -> tuple[str, dict[str, str]]:
        """The docstring without what moves into the schema, and that by parameter."""
        text = _docstring(self._function)
        if not _PARAMETER_SECTIONS.search(f"{text}\n") or self._sole_object:
            return text, {}
        import docstring_parser

        described = {p.arg_name: p.description for p in docstring_parser.parse(text).params if p.description}
        rest = _PARAMETER_SECTIONS.sub("", f"{text}\n") if described else text
        return re.sub(r"\n{3,}", "\n\n", rest).strip(), described

    @property
    def description(self) -> str:
        return self._docs[0]

    @cached_property
    def _types(self) -> dict[str, Any]:
        written = {
            key: Any if p.annotation is p.empty else p.annotation for key, p in self._parameters.items()
        }
        try:
            hints = _evaluated(self._function, written)
        except NameError as error:
            raise UserError(f"{self._name}: define its types at module level ({error})") from None
        for key, hint in hints.items():
            if RunContext in (typing.get_origin(each) or each for each in choices_of(hint)):
                raise UserError(
                    f"{self._name}: its RunContext, {key!r}, must be its first positional parameter"
                )
        return hints

    @cached_property
    def _sole_object(self) -> str | None:
        """A function that takes one model, dataclass or TypedDict is called with that object's fields."""
        if len(self._types) == 1:
            ((key, annotation),) = self._types.items()
            marks = ("model_fields", "__dataclass_fields__", "__required_keys__")
            if isinstance(annotation, type) and any(hasattr(annotation, mark) for mark in marks):
                return None if getattr(annotation, "__pydantic_root_model__", False) else key
        return None

    @cached_property
    def _shape(self) -> TypeShape:
        if self._sole_object:
            return TypeShape(self._types[self._sole_object])
        from pydantic import with_config
        from pydantic.fields import FieldInfo
        from typing_extensions import TypedDict

        fields: dict[str, Any] = {}
        for key, annotation in self._types.items():
            default = self._parameters[key].default
            if isinstance(default, FieldInfo):
                fields[key] = Annotated[annotation, default]
            else:
                fields[key] = annotation if default is inspect.Parameter.empty else NotRequired[annotation]
        arguments = typing.cast(Any, TypedDict)(self._name, fields)
        return TypeShape(with_config(extra="allow" if self._open_ended else "forbid")(arguments))

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        defaults = {key: p.default for key, p in self._parameters.items() if p.default is not p.empty}
        simple = {key: value for key, value in defaults.items() if _is_plain(type(value))}
        if len(simple) == len(defaults) and all(map(_is_plain, self._types.values())):
            # The common case needs no Pydantic before the first call, which halves start-up time.
            schema: dict[str, Any] = {
                "type": "object",
                "properties": {key: msgspec.json.schema(kind) for key, kind in self._types.items()},
                "required": [key for key in self._types if key not in defaults],
                "additionalProperties": self._open_ended,
            }
        else:
            schema = {key: value for key, value in self._shape.json_schema.items() if key != "title"}
            if self._sole_object:
                return schema
        # They are matched by place, since an alias gives a property another name.
        with suppress(ValueError):
            pairs = list(zip(self._parameters.items(), schema["properties"].values(), strict=True))
            for (key, parameter), field in pairs:
                if description := self._docs[1].get(parameter.name):
                    field.setdefault("description", description)
                if simple.get(key) is not None:
                    field["default"] = simple[key]
        return schema

    @cached_property
    def validator(self) -> object:
        return self._shape.adapter

    @property
    def has_decimals(self) -> bool:
        return self._shape.has_decimals

    def _unwrapped(self, json: str | bytes) -> str | bytes:
        """A model may put the object under the parameter's name. Ignoring that key would drop every field."""
        with suppress(ValueError):
            ((key, inner),) = decode_fields(json).items()
            if key == self._sole_object and key not in self.json_schema.get("properties", ()):
                return bytes(inner)
        return json

    def validate(self, json: str | bytes) -> dict[str, Any]:
        if self._sole_object:
            value = {self._sole_object: self._shape.validate(self._unwrapped(json))}
        else:
            value = self._shape.validate(json)
        return {self._parameters[key].name if key in self._parameters else key: v for key, v in value.items()}
