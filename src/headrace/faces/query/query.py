"""The pull face: `query()` for a prompt or a series of them, `AgentClient` to interrupt and steer."""

from __future__ import annotations

import asyncio
import base64
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import Any, Self, TypeAlias
from uuid import uuid4

from ...capabilities.permissions import PermissionMode
from ...core.log import Log
from ...core.model import Model
from ...core.tasks import stop
from ...exceptions import HeadraceError, UserError
from ...messages import BinaryContent, ImageUrl, UserContent
from ...stores import open_store
from ..assemble import model_of
from ..options import AgentOptions
from ..session.engine import Engine
from .messages import Message, ResultMessage
from .translator import Translator, system_message

Prompt: TypeAlias = str | Sequence[UserContent] | Mapping[str, Any]

# How far a run under `AgentClient` may get ahead of a program that is not reading yet.
MAX_UNREAD = 4096

NOT_CONNECTED = "Not connected. Use `async with AgentClient(...)`, or call connect()."


async def query(
    *, prompt: Prompt | AsyncIterable[Prompt], options: AgentOptions | None = None
) -> AsyncGenerator[Message]:
    """An init message, then each prompt's messages and `ResultMessage`. Leaving the loop stops the run."""
    options = options or AgentOptions()
    try:
        engine = await _open(options)
    except HeadraceError as error:
        for message in _failure_to_open(options, error):
            yield message
        return
    translator, ticket, read_to_the_end = Translator(engine), None, False
    watchers: list[asyncio.Task[None]] = []
    try:
        yield translator.init()
        series = isinstance(prompt, AsyncIterable)
        async for each in prompt if isinstance(prompt, AsyncIterable) else _just(prompt):
            try:
                ticket = engine.submit(_content(each))
            except (HeadraceError, TypeError, ValueError) as error:
                yield _failure(engine.session_id, error)
                break
            if options.abort_event and not watchers:
                watchers.append(asyncio.create_task(_abort_on(options.abort_event, engine)))
            while not ticket.outcome:
                passages = await engine.advance()
                if ticket.outcome and not series:
                    passages += await engine.close()  # So that the result is last, with nothing left running.
                engine.recorder.publish()
                for message in translator.translate(passages):
                    yield message
            if engine.closing:
                break
        read_to_the_end = True
    finally:
        try:
            await engine.close()
        finally:
            await stop(watchers)
        if not read_to_the_end and ticket and ticket.run:
            await ticket.run.release_connections()


async def _open(options: AgentOptions) -> Engine:
    return await Engine.open(open_store(options.store), options, listened=False)


async def _abort_on(event: asyncio.Event, engine: Engine) -> None:
    await event.wait()
    engine.abort()


async def _just(prompt: Prompt) -> AsyncIterator[Prompt]:
    yield prompt


def _failure_to_open(options: AgentOptions, error: HeadraceError) -> list[Message]:
    session_id, model = options.resume or options.session_id or "", model_of(options)
    known = {"cwd": str(options.cwd or "."), "model": model if isinstance(model, str) else model.model_name}
    mode = options.permission_mode or "default"
    return [
        system_message(
            "init", session_id, str(uuid4()), **known, tools=[], mcp_servers=[], permissionMode=mode
        ),
        _failure(session_id, error),
    ]


def _failure(session_id: str, error: Exception) -> ResultMessage:
    return ResultMessage(
        "error_during_execution", 0, 0, True, 0, session_id, errors=[str(error)], uuid=str(uuid4())
    )


def _content(prompt: Prompt) -> str | Sequence[UserContent]:
    """A prompt may also be a `user` line of `stream-json`."""
    match prompt:
        case {"message": {"content": str(text)}}:
            return text
        case {"message": {"content": list(blocks)}}:
            return [_block(block) for block in blocks]
    if isinstance(prompt, Mapping):
        raise UserError('A prompt dict is {"type": "user", "message": {"role": "user", "content": ...}}')
    return prompt


def _block(block: Any) -> UserContent:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"source": {"data": str(data), "media_type": str(media_type)}}:
            return BinaryContent(base64.b64decode(data), media_type)
        case {"type": "image", "source": {"url": str(url)}}:
            return ImageUrl(url)
    raise UserError("A prompt's content blocks must be text, image or document blocks")


class AgentClient:
    """A conversation of many prompts. Unlike `query()`, it runs while you do something else."""

    def __init__(self, options: AgentOptions | None = None) -> None:
        self.options = options or AgentOptions()
        self._opened: Engine | None = None
        self._messages: Log[Message] = Log()
        self._pending: deque[Message] = deque()
        self._driver: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.disconnect()

    @property
    def _engine(self) -> Engine:
        if self._opened is None:
            raise UserError(NOT_CONNECTED)
        return self._opened

    @property
    def session_id(self) -> str:
        return self._engine.session_id

    async def connect(self) -> None:
        if self._opened is None:
            self._opened = await _open(self.options)
            self._messages, self._pending = Log(), deque()
            self._driver = asyncio.create_task(self._drive(self._opened))

    async def disconnect(self) -> None:
        engine, driver, self._opened = self._opened, self._driver, None
        if engine and driver:
            try:
                await stop([driver])
            finally:
                await engine.close()
                self._messages.close()

    async def _drive(self, engine: Engine) -> None:
        messages, translator = self._messages, Translator(engine)
        try:
            messages.append(translator.init())
            while not engine.closing:
                passages = await engine.advance()
                engine.recorder.publish()
                for message in translator.translate(passages):
                    messages.append(message)
                if len(messages.unread) > MAX_UNREAD:
                    await messages.drained()
        finally:
            for message in translator.translate(await engine.close()):
                messages.append(message)
            messages.close()

    async def query(self, prompt: Prompt | AsyncIterable[Prompt]) -> None:
        """Store and queue the prompt, without waiting for the reply."""
        engine = self._engine
        async for each in prompt if isinstance(prompt, AsyncIterable) else _just(prompt):
            engine.submit(_content(each))
            await engine.recorder.save()

    async def receive_messages(self) -> AsyncIterator[Message]:
        """Until the client disconnects."""
        if not self._driver:
            raise UserError(NOT_CONNECTED)
        while True:
            if not self._pending:
                self._pending += await self._messages.read()
            if not self._pending:
                return
            yield self._pending.popleft()

    async def receive_response(self) -> AsyncIterator[Message]:
        """Up to and including the next `ResultMessage`."""
        async for message in self.receive_messages():
            yield message
            if isinstance(message, ResultMessage):
                return

    async def interrupt(self) -> None:
        """Stop the prompt that is being answered. It still gets its result."""
        self._engine.abort()

    async def set_model(self, model: Model | str | None = None) -> None:
        self._engine.set_model(model or model_of(self.options), {})

    async def set_permission_mode(self, mode: PermissionMode) -> None:
        self._engine.set_permission_mode(mode)
