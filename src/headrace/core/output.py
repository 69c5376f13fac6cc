"""What counts as the answer: text, or a value of a given type."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import combinations
from typing import Any, Literal

import msgspec

from ..exceptions import ModelRetry, OutputTruncated, UserError
from ..messages import ModelResponse, ToolCallPart
from .context import RunContext
from .deferred import DeferredToolRequests
from .parameters import ModelRequestParameters, ToolDefinition
from .schema import SchemaShape, Shape, TypeShape, decode_fields, to_json, with_exact_numbers, with_json_read
from .signature import with_context
from .tasks import resolved, without_blocking
from .tool import Tool

OUTPUT_TOOL = "final_result"
# Providers want an object at the top, so any other value travels under this key.
WRAPPER_KEY = "response"

_GIVE_THE_ANSWER = "Give the final answer. This ends the conversation."


class Form:
    """One way to hand in a structured answer: as a value of some types, or as the arguments of a function."""

    def __init__(self, shape: Shape, function: Tool | None = None) -> None:
        self.shape = shape
        self.function = function
        self.description = _GIVE_THE_ANSWER + (f"\n\n{function.definition.description}" if function else "")

    @cached_property
    def wrapped(self) -> bool:
        return self.shape.json_schema.get("type") != "object"

    @cached_property
    def json_schema(self) -> dict[str, Any]:
        if not self.wrapped:
            return self.shape.json_schema
        inner = dict(self.shape.json_schema)
        shared = {key: inner.pop(key) for key in ("$defs", "definitions", "$schema") if key in inner}
        wrapper = {
            "properties": {WRAPPER_KEY: inner},
            "required": [WRAPPER_KEY],
            "additionalProperties": False,
        }
        return {"type": "object"} | wrapper | shared

    async def read(self, ctx: RunContext[Any], text: str) -> Any:
        text = text if text.startswith("[") else self._fields_read(text)
        value = self.shape.validate(with_exact_numbers(text, self.shape.json_schema, self.shape))
        if not self.function:
            return value
        function = self.function.bound(ctx, value)
        # A durable workflow may not start threads.
        return await (resolved(function()) if ctx.in_durable_context else without_blocking(function))

    def _fields_read(self, text: str) -> str:
        try:
            fields: dict[str, Any] = decode_fields(text)
            texts = {
                key: msgspec.json.decode(raw) for key, raw in fields.items() if bytes(raw).startswith(b'"')
            }
            fields |= with_json_read(texts, self.json_schema, self.shape)
            return to_json(fields[WRAPPER_KEY] if self.wrapped else fields).decode()
        except (ValueError, KeyError, RecursionError):
            if not self.wrapped:
                return text  # The shape says what is wrong with it.
            raise ModelRetry(f'Give a JSON object with the answer under "{WRAPPER_KEY}".') from None


class Output:
    def __init__(
        self,
        output_type: Any = str,
        validators: Sequence[Callable[..., Any]] = (),
        mode: Literal["tool", "native"] | None = None,
    ) -> None:
        """`output_type` is a type or a function, a list or union of those, or a JSON schema."""
        if mode not in (None, "tool", "native"):
            raise UserError(f'output_mode is "tool" or "native", not {mode!r}')
        self.validators = validators
        self.mode = mode
        self.forms: dict[str, Form] = {}
        """By the name of the tool that hands it in."""
        self.allows_text = self.defers = False
        if isinstance(output_type, dict):
            self.forms[OUTPUT_TOOL] = Form(shape := SchemaShape(output_type))
            shape.validator  # noqa: B018 - a bad schema fails now, not after the model has answered.
            return
        choices = _choices(output_type)
        self.allows_text = str in choices
        self.defers = DeferredToolRequests in choices
        functions = [Tool(each) for each in choices if inspect.isroutine(each) or isinstance(each, partial)]
        others = [str, DeferredToolRequests, *(each.function for each in functions)]
        kinds = list(dict.fromkeys(each for each in choices if each not in others))
        named = [(each.name, Form(each.shape, each)) for each in functions]
        if len(kinds) > 1 and _some_look_alike(kinds):
            named += [(getattr(each, "__name__", "value"), Form(TypeShape(each))) for each in kinds]
        elif kinds:
            self.forms[OUTPUT_TOOL] = Form(TypeShape(typing.Union[tuple(kinds)]))  # noqa: UP007
        for name, form in named:
            alone = not kinds and len(named) == 1
            tool = OUTPUT_TOOL if alone else re.sub(r"[^\w-]", "_", f"{OUTPUT_TOOL}_{name}", flags=re.A)[:64]
            if self.forms.setdefault(tool, form) is not form:
                raise UserError(
                    f"output_type has two choices named {name!r}, which a model cannot tell apart"
                )
        if not (self.forms or self.allows_text):
            raise UserError("output_type needs a type for the answer, as in [str, DeferredToolRequests]")

    def parameters(
        self, instructions: str | None, tools: list[ToolDefinition], model_prefers: str
    ) -> ModelRequestParameters:
        if not self.forms:
            return ModelRequestParameters(instructions, tools)
        if (self.mode or model_prefers) == "native" and not self.allows_text and len(self.forms) == 1:
            return ModelRequestParameters(
                instructions, tools, output_schema=self.forms[OUTPUT_TOOL].json_schema
            )
        own = [
            ToolDefinition(name, each.description.strip(), each.json_schema)
            for name, each in self.forms.items()
        ]
        return ModelRequestParameters(instructions, tools, own, self.allows_text)

    def is_output_tool(self, name: str) -> bool:
        return name in self.forms

    async def from_text(self, ctx: RunContext[Any], response: ModelResponse) -> Any:
        """The answer in a response that calls no tool. Raises `ModelRetry` if there is none."""
        if self.allows_text:
            return await self.check(ctx, response.text)
        if response.finish_reason == "length":
            raise OutputTruncated("The token limit cut the structured answer short. Raise `max_tokens`.")
        text = _unfenced(response.text.strip())
        if not (text.startswith(("{", "[")) and (form := self.forms.get(OUTPUT_TOOL))):
            names = " or ".join(f"`{name}`" for name in self.forms)
            raise ModelRetry(f"Prose is no answer here. Call {names} if you have it, or reply in JSON.")
        return await self.check(ctx, await form.read(ctx, text))

    async def from_call(self, ctx: RunContext[Any], call: ToolCallPart) -> Any:
        return await self.check(ctx, await self.forms[call.tool_name].read(ctx, call.args_as_json_str()))

    async def check(self, ctx: RunContext[Any], value: Any) -> Any:
        for validator in self.validators:
            value = await resolved(with_context(validator, ctx, value))
        return value


def _choices(output_type: Any) -> list[Any]:
    if isinstance(output_type, list | tuple):
        return [choice for each in output_type for choice in _choices(each)]
    is_union = typing.get_origin(output_type) in (types.UnionType, typing.Union)
    return list(typing.get_args(output_type)) if is_union else [output_type]


def _some_look_alike(kinds: list[Any]) -> bool:
    """Whether one type takes the fields of another as its own. A union would lose the choice."""

    def fields(schema: dict[str, Any]) -> dict[str, Any]:
        shown = ("type", "const", "enum")
        return {name: [each.get(key) for key in shown] for name, each in schema["properties"].items()}

    schemas = [schema for each in kinds if "properties" in (schema := TypeShape(each).json_schema)]
    return any(
        fields(later).items() <= fields(first).items() and {*first.get("required", ())} <= {*fields(later)}
        for first, later in combinations(schemas, 2)
    )


def _unfenced(text: str) -> str:
    """The one fenced block in a text, whatever words are round it. With several, none is the answer."""
    if text.startswith(("{", "[")):
        return text
    pieces = re.split(r"(?im)^[ \t]*```(?:json\w*)?|```json(?=\s*[{[])|```(?:json\w*)?[ \t\r.]*$", text)
    return (pieces[1] if len(pieces) in (2, 3) else text).strip("`").strip()
