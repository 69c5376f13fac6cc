"""What a caller can post, and the command that each body becomes. Nothing else reaches the agent."""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import UNSET

from ..core.journal import Answer
from ..messages import UserContent, UserPromptPart
from ..messages.parts import too_deep
from ..sessions import commands
from ..sessions.attachments import attached
from ..sessions.commands import Id
from .auth import Caller
from .refusals import Refusal

MAX_METADATA_BYTES = 16_384


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A caller who sends `cwd` or `model` is told that it has no effect."""


class NewSession(Strict):
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if too_deep(self.metadata) or len(msgspec.json.encode(self.metadata)) > MAX_METADATA_BYTES:
            raise Refusal(413, f"The metadata is larger than the limit of {MAX_METADATA_BYTES} bytes.")


class Fork(Strict):
    up_to_message_id: Id | None = None


class Attachment(Strict):
    media_type: Id
    data: bytes
    name: Id | None = None


class Message(Strict, tag="message"):
    prompt: str
    mode: Literal["enqueue", "immediate"] = "enqueue"
    attachments: list[Attachment] = []
    idempotency_key: Id | None = None
    replaces: Id | None = None

    def __post_init__(self) -> None:
        if not (self.prompt.strip() or self.attachments):
            raise Refusal(400, "The prompt is empty.")

    def command(self, caller: Caller, client_id: str | None = None) -> commands.Send:
        files = [attached(each.name, each.data, each.media_type) for each in self.attachments]
        content: str | list[UserContent] = [*filter(None, [self.prompt]), *files] if files else self.prompt
        return commands.Send(content, self.mode, client_id, self.idempotency_key, self.replaces)


class Resend(Strict):
    """Sends a prompt again in its own place, with its files. `prompt` replaces all of its text."""

    prompt: str | None = None
    idempotency_key: Id | None = None

    def command(self, earlier: UserPromptPart, compacts: bool) -> commands.Send:
        content = earlier.content if isinstance(earlier.content, str) else list(earlier.content)
        if self.prompt is not None:
            files = [] if isinstance(content, str) else [f for f in content if not isinstance(f, str)]
            if not (self.prompt.strip() or files):
                raise Refusal(400, "The prompt is empty.")
            content, compacts = [*filter(None, [self.prompt]), *files] if files else self.prompt, False
        return commands.Send(content, key=self.idempotency_key, replaces=earlier.id, compacts=compacts)


class Permission(Strict, tag="permission"):
    behavior: Literal["allow", "deny"]
    request_id: str = ""
    message: str = ""
    """What the model is told of a denial."""
    for_session: bool = False

    def command(self, caller: Caller) -> commands.Respond:
        if self.behavior == "deny":
            return _respond(caller, Answer(self.request_id, self.message, "denied"))
        return _respond(
            caller, Answer(self.request_id, True, for_session=self.for_session, only_approves=True)
        )


class Result(Strict, tag="answer"):
    """The user's answer to a question, or what came of a call that the client ran."""

    request_id: str = ""
    result: Any = UNSET
    error: str | None = None

    def __post_init__(self) -> None:
        if (self.result is UNSET) == (self.error is None) or too_deep(self.result):
            raise Refusal(400, "Give either `result`, nested at most 100 deep, or `error`.")

    def command(self, caller: Caller) -> commands.Respond:
        if self.error is not None:
            return _respond(caller, Answer(self.request_id, self.error, "failed"))
        return _respond(caller, Answer(self.request_id, self.result))


def command_of(body: Message | Permission | Result | commands.Command, caller: Caller) -> commands.Command:
    return body.command(caller) if isinstance(body, Strict) else body


def _respond(caller: Caller, answer: Answer) -> commands.Respond:
    return commands.Respond(msgspec.structs.replace(answer, by=caller.user), caller.staff or caller.owner)
