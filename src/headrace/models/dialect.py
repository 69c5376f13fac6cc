"""What every dialect's request builder shares."""

from __future__ import annotations

import base64
import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias

import msgspec

from ..core.model import ModelSettings, ReasoningEffort
from ..core.parameters import ModelRequestParameters, ToolDefinition
from ..exceptions import UserError
from ..messages import (
    BinaryContent,
    ModelMessage,
    ModelResponsePart,
    NativeToolCallPart,
    ToolCallPart,
    UserContent,
)
from ..messages.parts import too_deep
from .history import Result, Transcript, transcribe
from .parser import MAX_DEPTH, Parser
from .providers import Provider
from .rules import ModelRules, nearest_effort
from .schemas import tool_schema

Json: TypeAlias = dict[str, Any]

CACHE_MARK = {"cache_control": {"type": "ephemeral"}}
logger = logging.getLogger("headrace")


class Request(msgspec.Struct):
    """All that goes into a body, fitted to the model's rules. `items` are kept, and must not be changed."""

    instructions: str
    items: list[Json]
    last_turn: list[ModelResponsePart]
    tools: list[ToolDefinition]
    must_call: bool
    output_schema: Json | None
    effort: ReasoningEffort | None
    cache_marks: bool
    cache_key: str | None
    settings: ModelSettings

    def picked(self, **names: str) -> Json:
        """The settings that were given, under the provider's names for them."""
        settings: Any = self.settings
        return {theirs: settings[ours] for ours, theirs in names.items() if settings.get(ours) is not None}


class Dialect(ABC):
    """Builds the requests for one model, with no I/O."""

    parser: ClassVar[type[Parser[Any]]]
    models_path: str | None = "/models"
    takes_own_files = False
    """Whether a turn of the model's can hold the images that it made."""

    def __init__(self, provider: Provider, model: str, host: str, rules: ModelRules) -> None:
        self.provider = provider
        self.model = model
        self.rules = rules
        self.name = f"{provider.name}:{model}"
        self.issuer = f"{provider.dialect}@{host}"
        self._warnings: set[str] = set()

    @property
    @abstractmethod
    def path(self) -> str: ...

    def headers(self, extra: Mapping[str, str]) -> Mapping[str, str]:
        """The dialect's own, with the user's."""
        return extra

    @abstractmethod
    def user(self, results: list[Result], content: list[UserContent]) -> list[Json]:
        """The results of the last turn's calls, in the order of the calls, and then what the user said."""

    @abstractmethod
    def assistant(self, parts: list[ModelResponsePart]) -> list[Json]:
        """Nothing, if none of the parts can be sent. Any `provider_details` here are this provider's own."""

    @abstractmethod
    def body(self, request: Request) -> Json: ...

    def reads(self, media_type: str) -> bool:
        if media_type.startswith("image/"):
            return self.rules.images
        return media_type == "application/pdf" and self.rules.pdfs is not None

    def enforceable(self, schema: Json) -> Json | None:
        """The output schema as the API can enforce it, if it can."""
        return schema

    async def write(
        self, messages: list[ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> bytes:
        return self.encode(await transcribe(self, messages), settings, parameters)

    def encode(
        self, transcript: Transcript, settings: ModelSettings, parameters: ModelRequestParameters
    ) -> bytes:
        transcript.check_newest_prompt()
        body = self.body(self._request(transcript, settings, parameters))
        for ours, theirs in self.provider.renames.items():
            if ours in body:
                body[theirs] = body.pop(ours)
        if extra := settings.get("extra_body"):
            body = _merged(body, extra)
        return _to_wire(body)

    def _request(
        self, transcript: Transcript, settings: ModelSettings, parameters: ModelRequestParameters
    ) -> Request:
        """What the provider cannot be made to enforce is asked for in the instructions."""
        rules, effort = self.rules, self._effort(settings.get("reasoning_effort"))
        instructions = [parameters.instructions, *transcript.system]
        tools = _fitted_tools(_to_wire(parameters.function_tools + parameters.output_tools))
        must_call = bool(tools) and not parameters.allow_text_output
        if must_call and rules.forced_calls != "always":
            thinks = effort != "none" if effort else rules.thinks_by_default
            if thinks or rules.forced_calls == "never":
                must_call = False
                answers = " or ".join(tool.name for tool in parameters.output_tools) or "a tool"
                instructions.append(f"Give your final answer by calling {answers}, never as text.")
        schema = None
        if (wanted := parameters.output_schema) is not None:
            has_tools = tools or settings.get("provider_tools")
            if rules.json_schema == "always" or (rules.json_schema == "without_tools" and not has_tools):
                schema = self.enforceable(wanted)
            if schema is None:
                self._warn("cannot enforce this output schema, so it is asked for in the instructions.")
                instructions.append(
                    f"Answer with JSON alone, fitting this schema: {_to_wire(wanted).decode()}"
                )
        caching, conversation = settings.get("prompt_caching", True), parameters.conversation_id
        return Request(
            "\n\n".join(filter(None, instructions)),
            transcript.items(),
            transcript.said,
            tools,
            must_call,
            schema,
            effort,
            caching and rules.cache_marks,
            _cache_key(conversation) if caching and rules.cache_key and conversation else None,
            settings,
        )

    def _effort(self, wanted: ReasoningEffort | None) -> ReasoningEffort | None:
        if not wanted or wanted in self.rules.efforts:
            return wanted
        effort = nearest_effort(wanted, self.rules)
        self._warn(f"does not take reasoning_effort {wanted!r}, so it gets {effort or 'no effort setting'}.")
        return effort

    def _warn(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            logger.warning("%s %s", self.name, problem)


@lru_cache(maxsize=64)
def _fitted_tools(tools: bytes) -> list[ToolDefinition]:
    """Every request of a run offers the same tools, and their JSON is the quickest way to tell."""
    return [
        ToolDefinition(tool["name"], tool["description"], tool_schema(tool["parameters_json_schema"]))
        for tool in msgspec.json.decode(tools)
    ]


@lru_cache(maxsize=1024)
def _cache_key(conversation_id: str) -> str:
    """A session's id may be too long for a key, and may say who the user is."""
    return hashlib.sha256(conversation_id.encode(errors="replace")).hexdigest()[:32]


def _to_wire(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # File names and arguments can hold lone surrogates, and UTF-8 cannot.
        import json

        plain = msgspec.to_builtins(value, enc_hook=_spell_out)
        return json.dumps(plain, ensure_ascii=False).encode(errors="replace")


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
    return (
        {"INVALID_JSON": text} if len(text) > 2 * MAX_DEPTH and too_deep(arguments, MAX_DEPTH) else arguments
    )


def arguments_text(call: ToolCallPart) -> str:
    """The model's own text where it is valid, which keeps the provider's prompt cache warm."""
    text, arguments = call.args_as_json_str(), arguments_object(call)
    return text if arguments and "INVALID_JSON" not in arguments else _encode(arguments).decode()
