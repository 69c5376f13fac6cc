"""The reply to one prompt, for protocols that answer each request with a stream of its own.

A stream stops at a question for the user, and a later request goes on from there. Any worker can do so, as
it translates the reply again from its start, and keeps quiet about what was sent before.
"""

from __future__ import annotations

import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import msgspec

from ..core.store import SessionInfo
from ..exceptions import SessionNotFound, StoreError, UserError
from ..faces.session import SessionEvent
from ..faces.session.stored import read_events
from ..messages import Outcome
from ..messages import payloads as p
from .commands import Abort, Answer, Attachment, Refusal, Send
from .hub import Hub

Chunk: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["text", "reasoning"]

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
    def pause(self, question: p.PermissionRequestedData) -> None: ...

    @abstractmethod
    def end(self, outcome: Outcome, error: p.SessionErrorData | None) -> None: ...


class Reply:
    """Picks out one prompt's events, and of a sub-agent's only the calls that need approval."""

    def __init__(self, dialect: Dialect, prompt_id: str, answered: str | None = None) -> None:
        self.dialect = dialect
        self.prompt_id = prompt_id
        self.over = False
        self.question: p.PermissionRequestedData | None = None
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
            self._begun = type(data) is p.UserMessageData and data.message_id == self.prompt_id
        elif not self.question:
            self._tell(event)
        elif type(data) is not p.PermissionCompletedData or data.request_id != self.question.request_id:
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
            case p.AssistantStreamingDeltaData():
                return None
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
            case p.PermissionRequestedData():
                self.question = data
                self._asked.add(data.permission_request.tool_call_id)
            case p.SessionErrorData():
                self._error = data
            case p.AssistantIdleData(ids, outcome) if self.prompt_id in ids:
                self.over = True
                self._close_block()
                return self.dialect.end(outcome, self._error)
        return self.dialect.tell(event)

    def _concerns_the_user(self, data: object) -> bool:
        return isinstance(data, p.PermissionRequestedData) or (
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


async def _stream(hub: Hub, info: SessionInfo, reply: Reply, after: int) -> AsyncGenerator[bytes]:
    dialect = reply.dialect
    yield _frames(dialect.opening(reply.prompt_id, continued=reply.answered is not None))
    async with hub.feed(info) as feed:
        while not reply.over and (batch := await feed.read(after)):
            after = batch.cursor
            for event in batch.events:
                reply.read(event)
            if not reply.answered:
                # Before `info.cursor`, the question's answer may be on the next page.
                if reply.question and hub.takes_answers and after >= info.cursor:
                    dialect.pause(reply.question)
                    reply.over = True
                if dialect.out:
                    yield _frames(dialect.out)
            dialect.out.clear()
    if not reply.over:
        dialect.end("failed", p.SessionErrorData("disconnected", "The server stopped sending this reply."))
    yield _frames(dialect.out) + dialect.last_frame


async def begin(
    hub: Hub, user: str | None, chat_id: str, prompt: Send, dialect: Dialect
) -> AsyncGenerator[bytes]:
    """The chat's id is its session's. These clients stop a reply by leaving, so a prompt aborts it."""
    try:
        info = await hub.store.info(chat_id)
    except SessionNotFound:
        try:
            await hub.create(user, chat_id)
        except UserError as error:
            raise Refusal(400, str(error)) from error
        except StoreError:
            await hub.find(user, chat_id)  # Unless another request made it meanwhile, this fails too.
    else:
        if info.user == user and info.under_way:
            await hub.do(info, Abort())
    info = await hub.find(user, chat_id)
    sent = await hub.do(info, prompt)
    return _stream(hub, await hub.store.info(chat_id), Reply(dialect, sent["message_id"]), info.cursor)


async def go_on(
    hub: Hub, info: SessionInfo, answers: Sequence[Answer], dialect: Dialect
) -> AsyncGenerator[bytes]:
    """Only the latest answer counts, since questions come one at a time."""
    by_id = {answer.request_id: answer for answer in answers}
    for after in (info.idle_cursor, 0):
        found = prompt = None
        async for event in read_events(hub.store, info, after):
            if isinstance(data := event.data, p.UserMessageData) and data.delivery != "steering":
                prompt = event
            elif isinstance(data, p.PermissionRequestedData) and data.request_id in by_id and prompt:
                found = prompt, by_id[data.request_id]
        if found:
            prompt, answer = found
            # If it is settled already, by another tab or a crash, the stream tells how.
            try:
                await hub.do(info, answer)
            except Refusal as refusal:
                if refusal.status != 409:
                    raise
            reply = Reply(dialect, prompt.data.message_id, answer.request_id)
            return _stream(hub, await hub.store.info(info.session_id), reply, prompt.cursor - 1)
    raise Refusal(400, "The request has neither a new prompt nor the answer to a question of this session.")


async def replay(hub: Hub, info: SessionInfo, dialect: Dialect) -> AsyncGenerator[bytes] | None:
    """The reply that is under way, from its start."""
    prompts: dict[str, int] = {}
    async for event in read_events(hub.store, info, info.idle_cursor):
        if isinstance(event.data, p.UserMessageData):
            prompts[event.data.message_id] = event.cursor
        elif isinstance(event.data, p.AssistantIdleData):
            prompts = {id: cursor for id, cursor in prompts.items() if id not in event.data.message_ids}
    for prompt_id, cursor in prompts.items():
        return _stream(hub, info, Reply(dialect, prompt_id), cursor - 1)
    return None


def inline_file(media_type: str, url: str) -> Attachment:
    """The server fetches nothing for a caller."""
    head, _, data = url.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        with suppress(ValueError):
            return Attachment(media_type, base64.b64decode(data, validate=True))
    raise Refusal(400, "A file must be sent inline, as base64.")
