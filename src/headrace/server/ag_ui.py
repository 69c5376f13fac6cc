"""The AG-UI protocol, version 1.0. A thread is a session, and a permission request is an interrupt."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ..messages import Outcome
from ..messages import payloads as p
from ..sessions.commands import Id
from ..sessions.events import SessionEvent
from . import bodies, replies
from .access import find
from .auth import Caller
from .hub import Hub
from .replies import Chunk, Dialect, Kind
from .wire import EventStream, convert, read_body

_OPTIONAL_ID: Any = Id | None
TEXT_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class Source(msgspec.Struct, rename="camel"):
    type: str = ""
    value: str = ""
    mime_type: str = ""


class Part(msgspec.Struct):
    type: str
    text: str = ""
    source: Source = msgspec.field(default_factory=Source)


class Decision(msgspec.Struct):
    approved: bool
    reason: str | None = None


class Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: str
    payload: Any = None

    def answer(self) -> bodies.Permission | bodies.Result:
        if self.status == "resolved" and isinstance(self.payload, dict) and "answer" in self.payload:
            return bodies.Result(result=self.payload["answer"])
        given = convert(self.payload, Decision) if self.status == "resolved" else Decision(False)
        return bodies.Permission("allow" if given.approved else "deny", message=given.reason or "")


class RunInput(msgspec.Struct, rename="camel"):
    """Of the messages, only the last reaches the model. The history is the server's own."""

    thread_id: str
    run_id: str
    messages: list[dict[str, Any]]
    resume: list[Resume] | None = None

    def replaced(self, prompts: list[p.UserMessageData]) -> str | None:
        """The protocol has no word for an edit: the client just sends less history than there was."""
        *earlier, last = (message.get("id") for message in self.messages if message.get("role") == "user")
        names = [(prompt.client_id, prompt.message_id) for prompt in prompts]
        for id, offset in [(last, 0), *((id, 1) for id in earlier[-1:])]:
            if places := [place + offset for place, both in enumerate(names) if id and id in both]:
                return prompts[places[-1]].message_id if places[-1] < len(prompts) else None
        return None


class AgUi(Dialect):
    def __init__(self, run: RunInput) -> None:
        super().__init__()
        self._ids = {"threadId": run.thread_id, "runId": run.run_id}
        self._messages = {str(message.get("id")): message for message in run.messages}
        """What the client holds, for when some of it must be taken back."""
        self._has_results = {
            message.get("toolCallId") for message in run.messages if message.get("role") == "tool"
        }
        self._parent = ""
        self._streaming: dict[str, None] = {}
        self._shown: set[str] = set()

    def _add(self, kind: str, **fields: Any) -> None:
        self.out.append({"type": kind, **fields})

    def opening(self, prompt_id: str, continued: bool) -> list[Chunk]:
        return [{"type": "RUN_STARTED", **self._ids}]

    def open_block(self, kind: Kind, id: str) -> None:
        if kind == "text":
            self._parent = id
            self._add("TEXT_MESSAGE_START", messageId=id, role="assistant")
        else:
            self._add("REASONING_START", messageId=id)
            self._add("REASONING_MESSAGE_START", messageId=id, role="reasoning")

    def add_to_block(self, kind: Kind, id: str, text: str) -> None:
        name = "TEXT_MESSAGE_CONTENT" if kind == "text" else "REASONING_MESSAGE_CONTENT"
        self.out.append({"type": name, "messageId": id, "delta": text})

    def close_block(self, kind: Kind, id: str) -> None:
        for name in ["TEXT_MESSAGE_END"] if kind == "text" else ["REASONING_MESSAGE_END", "REASONING_END"]:
            self._add(name, messageId=id)

    def _add_to_call(self, call_id: str, name: str, text: str) -> None:
        if call_id not in self._shown:
            self._shown.add(call_id)
            self._streaming[call_id] = None
            self._add("TOOL_CALL_START", toolCallId=call_id, toolCallName=name, parentMessageId=self._parent)
        if text:
            self._add("TOOL_CALL_ARGS", toolCallId=call_id, delta=text)

    def _show(self, call_id: str, name: str, arguments: object) -> None:
        call = {"name": name, "arguments": msgspec.json.encode(arguments or {}).decode()}
        if call_id not in self._shown:
            self._add_to_call(call_id, name, call["arguments"])
        calls = self._messages.setdefault(self._parent, {"id": self._parent, "role": "assistant"})
        if all(each.get("id") != call_id for each in calls.setdefault("toolCalls", [])):
            calls["toolCalls"].append({"id": call_id, "type": "function", "function": call})

    def _end_calls(self) -> None:
        for call_id in self._streaming:
            self._add("TOOL_CALL_END", toolCallId=call_id)
        self._streaming.clear()

    def tell(self, event: SessionEvent) -> None:
        match event.data:
            case p.AssistantToolCallDeltaData(call_id, text, name):
                self._add_to_call(call_id, name or "", text)
            case p.AssistantTurnStartData():
                self._parent, self._shown = str(event.id), set()
            case p.AssistantMessageData(_, content, requests):
                if content:
                    self._messages[self._parent] = {
                        "id": self._parent,
                        "role": "assistant",
                        "content": content,
                    }
                for each in requests or ():
                    self._show(each.tool_call_id, each.name, each.arguments)
                self._end_calls()
            case p.AssistantReasoningData(id, content):
                self._messages[id] = {"id": id, "role": "reasoning", "content": content}
            case p.AssistantMessageRetractedData(message_id, reasoning_id, tool_call_id=None):
                self._end_calls()
                gone = message_id, reasoning_id, self._parent
                self._messages = {id: each for id, each in self._messages.items() if id not in gone}
                self._parent, self._shown = str(event.id), set()
                self._add("MESSAGES_SNAPSHOT", messages=list(self._messages.values()))
            case p.PermissionRequestedData() | p.UserInputRequestedData() | p.ExternalToolRequestedData():
                self._show(*replies.call_of(event.data))
                self._end_calls()
            case p.ExternalToolCompletedData(_, call_id) if call_id in self._has_results:
                self._shown.discard(call_id)
            case p.ToolExecutionCompleteData(call_id, _, _, result, error) if call_id in self._shown:
                id, content = str(event.id), error.message if error else result.content if result else ""
                self._messages[id] = {"id": id, "role": "tool", "toolCallId": call_id, "content": content}
                self._add("TOOL_CALL_RESULT", messageId=id, toolCallId=call_id, content=content, role="tool")
            case p.SessionCustomData(name, payload):
                self._add("CUSTOM", name=name, value=payload)
            case p.AssistantTurnEndData():
                self._end_calls()

    def pause(self, question: p.QuestionData) -> None:
        if isinstance(
            question, p.ExternalToolRequestedData
        ):  # A call without a result is the client's to run.
            return self.end("finished", None)
        call_id, name, arguments = replies.call_of(question)
        if isinstance(question, p.PermissionRequestedData):
            reason, message, schema = "tool_call", question.permission_request.reason, APPROVAL_SCHEMA
        else:
            reason, message, schema = "input_required", question.question, TEXT_SCHEMA
        interrupt = {
            "id": question.request_id,
            "reason": reason,
            "message": message,
            "toolCallId": call_id,
            "responseSchema": schema,
            # A hook may have changed them since the call was shown.
            "metadata": {"toolName": name, "arguments": arguments or {}},
        }
        return self._add(
            "RUN_FINISHED", **self._ids, outcome={"type": "interrupt", "interrupts": [interrupt]}
        )

    def end(self, outcome: Outcome, error: p.SessionErrorData | None) -> None:
        self._end_calls()
        if error:
            self._add("RUN_ERROR", message=error.message, code=error.error_type)
        else:
            kind = "cancelled" if outcome == "aborted" else "success"
            self._add("RUN_FINISHED", **self._ids, outcome={"type": kind})


def _prompt(content: object) -> bodies.Message:
    parts = [Part("text", content)] if isinstance(content, str) else convert(content, list[Part])
    sources = [part.source for part in parts if part.type != "text"]
    files = [
        replies.inline_file(
            each.mime_type, f"data:;base64,{each.value}" if each.type == "data" else each.value
        )
        for each in sources
    ]
    return bodies.Message("\n\n".join(part.text for part in parts if part.type == "text"), attachments=files)


async def run(hub: Hub, request: Request, caller: Caller) -> Response:
    body = await read_body(request, RunInput, hub.limits.max_body_bytes)
    if not body.resume and body.messages and (last := body.messages[-1]).get("role") == "user":
        prompt, id = _prompt(last.get("content")), convert(last.get("id"), _OPTIONAL_ID)
        chunks = await replies.begin(hub, caller, body.thread_id, prompt, AgUi(body), id, body.replaced)
    else:
        answers = {each.interrupt_id: each.answer() for each in body.resume or ()}
        for message in takewhile(lambda message: message.get("role") == "tool", reversed(body.messages)):
            error = message.get("error")
            result = (
                bodies.Result(error=str(error)) if error else bodies.Result(result=message.get("content"))
            )
            answers.setdefault(str(message.get("toolCallId")), result)
        chunks = await replies.go_on(
            hub, caller, await find(hub, caller, body.thread_id), answers, AgUi(body)
        )
    return EventStream(chunks, hub.limits.heartbeat)


ROUTES = [("POST", "/ag-ui", run)]
