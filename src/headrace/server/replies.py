"""The reply to one prompt, for protocols that answer each request with a stream of its own.

A stream stops at a question for the user, and a later request goes on from there. Any worker can do so, as
it translates the reply again from its start, and keeps quiet about what was sent before.
"""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from ..core.store import SessionInfo
from ..exceptions import NotWaiting
from ..messages import Outcome
from ..messages import payloads as p
from ..sessions.commands import Abort
from ..sessions.events import SessionEvent, SessionEventType
from ..sessions.rewinding import standing
from ..sessions.shown import Shown
from ..sessions.stored import read_events
from .access import batches, find_or_create
from .auth import Caller
from .bodies import Attachment, Message, Permission, Result
from .hub import Hub
from .refusals import Refusal

Answers: TypeAlias = Mapping[str, Permission | Result]
"""An approval by its request's id, and a result by that or by its call's id, with any question's words."""
Chunk: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["text", "reasoning"]

_PROMPTS = SessionEventType.USER_MESSAGE, SessionEventType.SESSION_SNAPSHOT_REWIND
_encode = msgspec.json.Encoder().encode


class Dialect(ABC):
    """One protocol's words for a reply. Its methods add chunks to `out`."""

    last_frame = b""

    def __init__(self) -> None:
        self.out: list[Chunk] = []

    @abstractmethod
    def opening(self, prompt_id: str, continued: bool) -> list[Chunk]: ...

    @abstractmethod
    def open_block(self, kind: Kind, id: str) -> None: ...

    @abstractmethod
    def add_to_block(self, kind: Kind, id: str, text: str) -> None: ...

    @abstractmethod
    def close_block(self, kind: Kind, id: str) -> None: ...

    @abstractmethod
    def tell(self, event: SessionEvent) -> None:
        """Every event but those of text and reasoning deltas."""

    @abstractmethod
    def pause(self, question: p.QuestionData) -> None: ...

    @abstractmethod
    def end(self, outcome: Outcome, error: p.SessionErrorData | None) -> None: ...


class ReplyReader:
    """Picks out one prompt's events, and of a sub-agent's only the calls that ask a question."""

    def __init__(self, dialect: Dialect, prompt_id: str, answered: str | None = None) -> None:
        self.dialect = dialect
        self.prompt_id = prompt_id
        self.over = False
        self.question: p.QuestionData | None = None
        self.answered = answered
        """The stream before this one stopped at this request."""
        self._begun = False
        self._held: list[SessionEvent] = []
        self._asked: set[str] = set()
        self._block: tuple[Kind, str] | None = None
        self._streamed = {"text": 0, "reasoning": 0}
        self._error: p.SessionErrorData | None = None

    def read(self, event: SessionEvent) -> None:
        data = event.data
        if not self._begun:
            starts = isinstance(data, p.UserMessageData | p.UserMessageWithdrawnData)
            self._begun = starts and data.message_id == self.prompt_id
        elif not self.question:
            self._tell(event)
        elif not isinstance(data, p.QuestionEndData) or data.request_id != self.question.request_id:
            # So that a stream always stops at the same place, however soon the answer comes.
            self._held.append(event)
        else:
            if data.request_id == self.answered:
                self.answered = None
                self.dialect.out.clear()
            held, self._held, self.question = self._held, [], None
            for each in (event, *held):
                self.read(each)

    def _tell(self, event: SessionEvent) -> None:
        data = event.data
        if self.over or (event.agent_id and not self._concerns_the_user(data)):
            return None
        match data:
            case p.AssistantMessageDeltaData():
                return self._write("text", data.message_id, data.delta_content)
            case p.AssistantReasoningDeltaData():
                return self._write("reasoning", data.reasoning_id, data.delta_content)
            case p.AssistantMessageData(id, content, _, reasoning):
                # A structured answer has no deltas, nor has a session that another program runs unstreamed.
                self._write("reasoning", f"{id}-reasoning", (reasoning or "")[self._streamed["reasoning"] :])
                self._write("text", id, content[self._streamed["text"] :])
                self._end_message()
            case p.AssistantMessageRetractedData(tool_call_id=None):
                self._end_message()
            case p.AssistantToolCallDeltaData():
                self._close_block()
            case p.PermissionRequestedData() | p.UserInputRequestedData() | p.ExternalToolRequestedData():
                self.question = data
                self._asked.add(data.tool_call_id)
            case p.SessionErrorData():
                self._error = data
            case p.AssistantIdleData(ids, outcome) if self.prompt_id in ids:
                self.over = True
                self._close_block()
                return self.dialect.end(outcome, self._error)
        return self.dialect.tell(event)

    def _concerns_the_user(self, data: object) -> bool:
        return isinstance(data, p.QuestionData) or (
            isinstance(data, p.ToolExecutionCompleteData) and data.tool_call_id in self._asked
        )

    def _write(self, kind: Kind, id: str, text: str) -> None:
        if text:
            if self._block != (kind, id):
                self._close_block()
                self._block = kind, id
                self.dialect.open_block(kind, id)
            self._streamed[kind] += len(text)
            self.dialect.add_to_block(kind, id, text)

    def _close_block(self) -> None:
        if self._block:
            self.dialect.close_block(*self._block)
            self._block = None

    def _end_message(self) -> None:
        self._close_block()
        self._streamed = {"text": 0, "reasoning": 0}


def _frames(chunks: list[Chunk]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])


async def _stream(
    hub: Hub, caller: Caller, info: SessionInfo, reply: ReplyReader, after: int
) -> AsyncGenerator[bytes]:
    dialect = reply.dialect
    yield _frames(dialect.opening(reply.prompt_id, continued=reply.answered is not None))
    async with aclosing(batches(hub, caller, hub.feed(info), after, list)) as stream:
        async for events in stream:
            for event in events:
                reply.read(event)
            # Before `info.cursor`, the question's answer may be on the next page.
            question = None if reply.answered or events[-1].cursor < info.cursor else reply.question
            if question and await _is_for(hub, caller, info, question):
                dialect.pause(question)
                reply.over = True
            if dialect.out and not reply.answered:
                yield _frames(dialect.out)
            dialect.out.clear()
            if reply.over:
                break
    if not reply.over:
        dialect.end("failed", p.SessionErrorData("disconnected", "The server stopped sending this reply."))
    yield _frames(dialect.out) + dialect.last_frame


async def _is_for(hub: Hub, caller: Caller, info: SessionInfo, question: p.QuestionData) -> bool:
    """If a callback or staff will answer instead, the stream waits for them."""
    if isinstance(question, p.PermissionRequestedData) and question.permission_request.needs_staff:
        return caller.staff or caller.owner
    return question.request_id in (await hub.store.info(info.session_id)).questions


async def begin(
    hub: Hub,
    caller: Caller,
    chat_id: str,
    prompt: Message,
    dialect: Dialect,
    client_id: str | None,
    replaced: Callable[[list[p.UserMessageData]], str | None] | None,
) -> AsyncGenerator[bytes]:
    """These clients stop a reply by leaving, so a prompt aborts it. `replaced` finds what it edits."""
    info = await find_or_create(hub, caller, chat_id)
    if replaced and info.summary is not None:
        events = standing([event async for event in read_events(hub.store, info, only=_PROMPTS)])
        prompt = replace(prompt, replaces=replaced([event.data for event in events]))
    if info.status != "idle":
        await hub.do(info, Abort())
    sent = await hub.do(info, prompt.command(caller, client_id))
    reply = ReplyReader(dialect, sent["message_id"])
    return _stream(hub, caller, await hub.store.info(info.session_id), reply, info.cursor)


async def go_on(
    hub: Hub, caller: Caller, info: SessionInfo, answers: Answers, dialect: Dialect
) -> AsyncGenerator[bytes]:
    """The client's last stream stopped at the first question that is still open, or else at the last."""
    for after in (info.idle_cursor, 0):
        prompt, found = None, list[tuple[SessionEvent, p.QuestionData, Permission | Result]]()
        async for event in read_events(hub.store, info, after):
            if isinstance(data := event.data, p.UserMessageData) and data.delivery != "steering":
                prompt = event
            elif prompt and isinstance(data, p.QuestionData):
                answer = next((answers[key] for key in _keys_of(data) if key in answers), None)
                if answer:
                    # Some providers use the same call ids in every turn.
                    found = [each for each in found if each[2] is not answer] + [(prompt, data, answer)]
        if found:
            break
    else:
        raise Refusal(
            400, "The request has neither a new prompt nor the answer to a question of this session."
        )
    still_open = [each for each in found if each[1].request_id in info.questions]
    for _, question, answer in still_open:
        # If it was settled meanwhile, by another tab, the stream tells how.
        with suppress(NotWaiting):
            await hub.do(info, replace(answer, request_id=question.request_id).command(caller))
    prompt, question, _ = still_open[0] if still_open else found[-1]
    reply = ReplyReader(dialect, prompt.data.message_id, question.request_id)
    return _stream(hub, caller, await hub.store.info(info.session_id), reply, prompt.cursor - 1)


def _keys_of(question: p.QuestionData) -> list[str]:
    """One call may ask several questions in turn, and a late answer must not pass for the next one's."""
    if isinstance(question, p.PermissionRequestedData):
        return [question.request_id]
    words = getattr(question, "question", "")
    return [question.request_id, f"{question.tool_call_id} {words}", question.tool_call_id]


async def replay(
    hub: Hub, caller: Caller, info: SessionInfo, dialect: Dialect
) -> AsyncGenerator[bytes] | None:
    """The reply that is under way, from its start."""
    shown = Shown([event async for event in read_events(hub.store, info, info.idle_cursor)])
    for prompt_id, event in shown.prompts.items():
        return _stream(hub, caller, info, ReplyReader(dialect, prompt_id), event.cursor - 1)
    return None


def call_of(question: p.QuestionData) -> tuple[str, str, object]:
    """The id, the tool and the arguments of the call that a question is about."""
    if isinstance(question, p.UserInputRequestedData):
        return (
            question.tool_call_id,
            "AskUser",
            {"question": question.question, "choices": question.choices or []},
        )
    call = question.permission_request if isinstance(question, p.PermissionRequestedData) else question
    return call.tool_call_id, call.tool_name, call.arguments


def inline_file(media_type: str, url: str, name: str | None = None) -> Attachment:
    """The server fetches nothing for a caller."""
    head, _, data = url.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        with suppress(ValueError):
            return Attachment(media_type, base64.b64decode(data, validate=True), name)
    raise Refusal(400, "A file must be sent inline, as base64.")
