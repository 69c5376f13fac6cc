"""The Vercel AI SDK's UI message stream, as `useChat` of version 7 reads it."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ..exceptions import SessionNotFound
from ..messages import Outcome
from ..messages import payloads as p
from ..sessions.commands import Id
from ..sessions.events import SessionEvent
from . import bodies, replies
from .access import find
from .auth import Caller
from .hub import Hub
from .replies import Chunk, Dialect, Kind
from .wire import EventStream, read_body

FINISH_REASONS = {"length": "length", "content_filter": "content-filter"}


class Approval(msgspec.Struct):
    id: str
    approved: bool = False
    reason: str | None = None


class Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    media_type: str = ""
    url: str = ""
    state: str = ""
    filename: Id | None = None
    approval: Approval | None = None
    tool_call_id: str = ""
    input: Any = None
    output: Any = None
    error_text: str = ""

    @property
    def answer_key(self) -> str:
        asked = self.type == "tool-AskUser" and isinstance(self.input, dict) and self.input.get("question")
        return f"{self.tool_call_id} {asked}" if asked else self.tool_call_id


class Message(msgspec.Struct):
    role: str
    parts: list[Part]
    id: Id | None = None


class Chat(msgspec.Struct, rename="camel"):
    """Only the last message is read. The history is the server's own."""

    id: str
    messages: list[Message]
    trigger: str = ""
    message_id: str | None = None

    def replaced(self, prompts: list[p.UserMessageData]) -> str | None:
        """The prompt that was edited, or whose reply is to be made again."""
        id, place = self.messages[-1].id, sum(message.role == "user" for message in self.messages) - 1
        named = [prompt for prompt in prompts if id in (prompt.client_id, prompt.message_id)]
        # Format 1 did not keep the client's ids.
        in_its_place = [prompt for prompt in prompts[place : place + 1] if not prompt.client_id]
        return next((prompt.message_id for prompt in reversed(named or in_its_place)), None)


class Vercel(Dialect):
    last_frame = b"data: [DONE]\n\n"

    def __init__(self) -> None:
        super().__init__()
        self._step: list[Chunk] = []
        self._open: dict[str, None] = {}
        """The calls that are shown and have no result."""
        self._arguments: dict[str, object] = {}
        self._finish_reason = "stop"

    def _add(self, chunk: Chunk) -> None:
        self.out.append(chunk)
        self._step.append(chunk)

    def _new_step(self, kind: str) -> None:
        self.out.append({"type": kind})
        self._step = []

    def _call(self, kind: str, call_id: str, **fields: Any) -> None:
        # `providerExecuted` tells the client that the call is not for it to run.
        self._add({"type": f"tool-{kind}", "toolCallId": call_id, "providerExecuted": True, **fields})

    def _show(self, call_id: str, name: str, arguments: object) -> None:
        self._open[call_id], self._arguments[call_id] = None, arguments
        self._call("input-available", call_id, toolName=name, input=arguments or {})

    def opening(self, prompt_id: str, continued: bool) -> list[Chunk]:
        return [{"type": "start"} if continued else {"type": "start", "messageId": f"{prompt_id}-reply"}]

    def open_block(self, kind: Kind, id: str) -> None:
        self._add({"type": f"{kind}-start", "id": id})

    def add_to_block(self, kind: Kind, id: str, text: str) -> None:
        self._add({"type": "text-delta" if kind == "text" else "reasoning-delta", "id": id, "delta": text})

    def close_block(self, kind: Kind, id: str) -> None:
        self._add({"type": f"{kind}-end", "id": id})

    def tell(self, event: SessionEvent) -> None:
        match event.data:
            case p.AssistantToolCallDeltaData(call_id, text, name):
                if call_id not in self._open:
                    self._open[call_id] = None
                    self._call("input-start", call_id, toolName=name or "")
                if text:
                    self._add({"type": "tool-input-delta", "toolCallId": call_id, "inputTextDelta": text})
            case p.AssistantTurnStartData():
                self._new_step("start-step")
            case p.AssistantMessageData(tool_requests=requests, finish_reason=reason):
                self._finish_reason = FINISH_REASONS.get(reason or "", "stop")
                for each in requests or ():
                    self._show(each.tool_call_id, each.name, each.arguments)
            case p.AssistantMessageRetractedData(tool_call_id=None):
                self._open.clear()
                self._new_step("reset-step")
            case p.PermissionRequestedData() | p.UserInputRequestedData() | p.ExternalToolRequestedData():
                self._set_apart(event.data.tool_call_id)
                self._show(*replies.call_of(event.data))
            case p.ToolExecutionStartData(call_id, name, arguments) if call_id not in self._open:
                self._show(call_id, name, arguments)
            case p.ToolExecutionCompleteData(call_id, name, _, result, error):
                if call_id not in self._open:
                    self._show(call_id, name, self._arguments.get(call_id))
                del self._open[call_id]
                if not error:
                    self._call("output-available", call_id, output=result and result.content)
                elif error.code == "denied":
                    self._add({"type": "tool-output-denied", "toolCallId": call_id})
                else:
                    self._call("output-error", call_id, errorText=error.message)
            case p.ToolExecutionPartialResultData(call_id, text):
                data = {"toolCallId": call_id, "text": text}
                self.out.append({"type": "data-tool-output", "data": data, "transient": True})
            case p.SessionCustomData(name, payload):
                self._add({"type": f"data-{name}", "data": payload})
            case p.AssistantTurnEndData():
                for call_id in self._open:
                    self._call("output-error", call_id, errorText="The call was not made.")
                self._open.clear()
                self._new_step("finish-step")

    def _set_apart(self, asking: str) -> None:
        """The client sends an answer only if no other call of the step is open.

        So the open calls are taken out of view, and each comes back when it next has something to show.
        """
        if self._open.keys() <= {asking}:
            return
        kept = [chunk for chunk in self._step if chunk.get("toolCallId") not in self._open]
        self._new_step("reset-step")
        self.out += kept
        self._open.clear()
        self._new_step("finish-step")
        self._new_step("start-step")

    def pause(self, question: p.QuestionData) -> None:
        call_id, name, arguments = replies.call_of(question)
        if isinstance(question, p.PermissionRequestedData):
            ids = {"approvalId": question.request_id, "toolCallId": call_id}
            self.out.append(
                {"type": "tool-approval-request", **ids, "reason": question.permission_request.reason}
            )
        else:
            self._call(
                "input-available", call_id, toolName=name, input=arguments or {}, providerExecuted=False
            )
        self.out.append({"type": "finish", "finishReason": "tool-calls"})

    def end(self, outcome: Outcome, error: p.SessionErrorData | None) -> None:
        if error:
            self.out.append({"type": "error", "errorText": error.message})
        elif outcome == "aborted":
            self.out.append({"type": "abort"})
        else:
            self.out.append({"type": "finish", "finishReason": self._finish_reason})


def _respond(hub: Hub, chunks: AsyncGenerator[bytes]) -> Response:
    return EventStream(chunks, hub.limits.heartbeat, {"x-vercel-ai-ui-message-stream": "v1"})


async def chat(hub: Hub, request: Request, caller: Caller) -> Response:
    body = await read_body(request, Chat, hub.limits.max_body_bytes)
    last = body.messages[-1] if body.messages else Message("user", [])
    if last.role == "user":
        text = "\n\n".join(part.text for part in last.parts if part.type == "text")
        files = [replies.inline_file(f.media_type, f.url, f.filename) for f in last.parts if f.type == "file"]
        again = body.trigger == "regenerate-message" or (body.message_id and body.message_id == last.id)
        prompt, replaced = bodies.Message(text, attachments=files), body.replaced if again else None
        return _respond(hub, await replies.begin(hub, caller, body.id, prompt, Vercel(), last.id, replaced))
    answers: dict[str, bodies.Permission | bodies.Result] = {}
    for part in last.parts:
        if part.state == "approval-responded" and (given := part.approval):
            answers[given.id] = bodies.Permission(
                "allow" if given.approved else "deny", message=given.reason or ""
            )
        elif part.state == "output-available":
            answers[part.answer_key] = bodies.Result(result=part.output)
        elif part.state == "output-error":
            answers[part.answer_key] = bodies.Result(error=part.error_text)
    return _respond(
        hub, await replies.go_on(hub, caller, await find(hub, caller, body.id), answers, Vercel())
    )


async def resume(hub: Hub, request: Request, caller: Caller) -> Response:
    try:
        chunks = await replies.replay(
            hub, caller, await find(hub, caller, request.path_params["id"]), Vercel()
        )
    except SessionNotFound:  # `useChat` asks before a chat's first message too.
        chunks = None
    return (
        _respond(hub, chunks) if chunks else Response(status_code=204, headers={"cache-control": "no-store"})
    )


ROUTES = [("POST", "/vercel", chat), ("GET", "/vercel/{id}/stream", resume)]
