"""What every dialect's request builder shares."""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import msgspec

from ..core.model import ModelRequestParameters, ModelSettings, ToolDefinition
from ..exceptions import UserError
from ..messages import (
    BinaryContent,
    ModelMessage,
    ModelResponsePart,
    NativeToolCallPart,
    ToolCallPart,
    UserContent,
    UserPromptPart,
)
from .history import Result, is_text, transcribe
from .parser import MAX_DEPTH, Parser, too_deep
from .providers import Provider

Json: TypeAlias = dict[str, Any]


class Request(msgspec.Struct):
    """All that goes into a body. `items` are kept for the next request, so they must not be changed."""

    instructions: str
    items: list[Json]
    last_turn: list[ModelResponsePart]
    tools: list[ToolDefinition]
    must_call: bool
    output_schema: Json | None
    settings: ModelSettings

    def picked(self, **names: str) -> Json:
        """The settings that were given, under the provider's names for them."""
        settings: Any = self.settings
        return {theirs: settings[ours] for ours, theirs in names.items() if settings.get(ours) is not None}


class Dialect(ABC):
    """Builds the requests for one model, with no I/O."""

    parser: ClassVar[type[Parser[Any]]]
    path: str
    models_path = "/models"
    headers: Mapping[str, str] = {}

    def __init__(self, provider: Provider, model: str, host: str) -> None:
        self.provider = provider
        self.model = model
        self.issuer = f"{provider.dialect}@{host}"

    @abstractmethod
    def user(self, results: list[Result], content: list[UserContent]) -> list[Json]:
        """The results of the last turn's calls, in the order of the calls, and then what the user said."""

    @abstractmethod
    def assistant(self, parts: list[ModelResponsePart]) -> list[Json]:
        """Nothing, if none of the parts can be sent. Any `provider_details` here are this provider's own."""

    @abstractmethod
    def body(self, request: Request) -> Json: ...

    def reads(self, media_type: str) -> bool:
        return media_type.startswith("image/") or media_type == "application/pdf"

    def encode(
        self, messages: list[ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> bytes:
        if messages:
            self._check_attachments(messages[-1])
        transcript = transcribe(self, messages)
        tools = parameters.function_tools + parameters.output_tools
        body = self.body(
            Request(
                "\n\n".join(filter(None, [parameters.instructions, *transcript.system])),
                transcript.items(),
                transcript.said,
                tools,
                bool(tools) and not parameters.allow_text_output,
                parameters.output_schema,
                settings,
            )
        )
        for ours, theirs in self.provider.renames.items():
            if (value := body.pop(ours, None)) is not None and theirs:
                body[theirs] = value
        if extra := settings.get("extra_body"):
            body = _merged(body, extra)
        try:
            return _encode(body)
        except UnicodeEncodeError:  # File names and arguments can hold lone surrogates, and UTF-8 cannot.
            import json

            plain = msgspec.to_builtins(body, enc_hook=_spell_out)
            return json.dumps(plain, ensure_ascii=False).encode(errors="replace")

    def _check_attachments(self, newest: ModelMessage) -> None:
        """An older file that this model cannot read is only mentioned, so that the conversation can go on."""
        for part in newest.parts:
            if isinstance(part, UserPromptPart) and not isinstance(part.content, str):
                for kind in (item.media_type for item in part.content if isinstance(item, BinaryContent)):
                    if not (self.reads(kind) or is_text(kind)):
                        raise UserError(
                            f"{self.provider.name} cannot be sent a file of type {kind}. "
                            "Attach an image, a PDF or text."
                        )


def _merged(body: Json, extra: Json) -> Json:
    """Objects are merged, and None takes a field out."""
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged


class DataUrl:
    """Spelt out only while a body is encoded, so that no second copy of the file stays in memory."""

    def __init__(self, file: BinaryContent) -> None:
        self.file = file


def _spell_out(value: object) -> str:
    if not isinstance(value, DataUrl):
        raise UserError(f"The model settings hold a {type(value).__name__}, which is not JSON.")
    return f"data:{value.file.media_type};base64,{base64.b64encode(value.file.data).decode()}"


_encode = msgspec.json.Encoder(enc_hook=_spell_out).encode


def arguments_object(call: ToolCallPart | NativeToolCallPart) -> Json:
    """Providers parse the arguments in a history, and reject the request if they are no JSON object."""
    text, arguments = call.args_as_json_str(), call.args_as_dict()
    return {"INVALID_JSON": text} if len(text) > 2 * MAX_DEPTH and too_deep(arguments) else arguments


def arguments_text(call: ToolCallPart) -> str:
    """The model's own text where it is valid, which keeps the provider's prompt cache warm."""
    text, arguments = call.args_as_json_str(), arguments_object(call)
    return text if arguments and "INVALID_JSON" not in arguments else _encode(arguments).decode()
