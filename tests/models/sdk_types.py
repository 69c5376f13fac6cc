"""Checks a request body against the types in the provider's own SDK, allowing no unknown field."""

import collections.abc
import importlib
import json
import types
import typing
from functools import cache

import typing_extensions as extensions

TYPES = {
    "openai-chat": "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
    "openai-responses": "openai.types.responses.response_create_params:ResponseCreateParamsStreaming",
    "anthropic": "anthropic.types.message_create_params:MessageCreateParamsStreaming",
    "anthropic-beta": "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming",
}
# Other servers ask for these back, in an API that OpenAI defines without them.
CHAT_EXTENSIONS = ("reasoning", "reasoning_content", "reasoning_details")


def validate(dialect, body, beta=False):
    if dialect == "google":
        return validate_google(body)
    if dialect == "openai-chat":
        messages = [{k: v for k, v in m.items() if k not in CHAT_EXTENSIONS} for m in body["messages"]]
        body = {**body, "messages": messages}
    module, name = TYPES["anthropic-beta" if beta and dialect == "anthropic" else dialect].split(":")
    found = faults(getattr(importlib.import_module(module), name), body, "body")
    assert not found, found
    return None


def validate_google(body):
    from google.genai import types as google

    models = {
        "contents": google.Content,
        "systemInstruction": google.Content,
        "tools": google.Tool,
        "toolConfig": google.ToolConfig,
        "generationConfig": google.GenerationConfig,
    }
    for field, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            models[field].model_validate_json(json.dumps(item))


@cache
def fields_of(typed_dict):
    return extensions.get_type_hints(typed_dict, include_extras=True)


def faults(hint, value, path):
    """Pydantic would pass an `Iterable` field without looking inside it."""
    origin, arguments = extensions.get_origin(hint), extensions.get_args(hint)
    if hint in (object, typing.Any):
        return []
    if isinstance(hint, extensions.TypeAliasType):
        return faults(hint.__value__, value, path)
    if origin in (extensions.Required, extensions.NotRequired, extensions.Annotated):
        return faults(arguments[0], value, path)
    if origin in (typing.Union, types.UnionType):
        return min((faults(option, value, path) for option in arguments), key=distance)
    if extensions.is_typeddict(hint) and isinstance(value, dict):
        fields = fields_of(hint)
        required = {
            name for name, field in fields.items() if extensions.get_origin(field) is extensions.Required
        }
        found = [f"{path}.{name} is missing" for name in required - value.keys()]
        found += [f"{path}.{name} is unknown" for name in value.keys() - fields.keys()]
        return found + [
            f for k in value.keys() & fields.keys() for f in faults(fields[k], value[k], f"{path}.{k}")
        ]
    if origin is dict and isinstance(value, dict):
        return [f for key, item in value.items() for f in faults(arguments[1], item, f"{path}.{key}")]
    if origin in (typing.Literal, extensions.Literal):
        fits = value in arguments
    elif (
        origin
        and origin is not dict
        and issubclass(origin, collections.abc.Iterable)
        and isinstance(value, list)
    ):
        return [f for at, item in enumerate(value) for f in faults(arguments[0], item, f"{path}[{at}]")]
    else:
        fits = type(value) is hint or (hint is float and type(value) is int)
    return [] if fits else [f"{path} is wrong: {value!r:.60}"]


def distance(found):
    """The option of a union that came nearest is the one to report."""
    return (
        bool(found),
        sum(".type is wrong" in fault for fault in found),
        -max((f.split()[0].count(".") for f in found), default=0),
    )
