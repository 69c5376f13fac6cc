"""The steps of a voice run: stay connected, pass frames to the dialogue, and run tools beside the audio."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from ..core.journal import Journal
from ..core.run import Run
from ..core.tasks import Signal, stop
from ..core.tool_calls import run_tool_calls
from ..exceptions import ModelConnectionError, ModelError
from ..messages import ModelRequest, RealtimeSessionErrorEvent, RealtimeSessionReconnectEvent
from ..models.errors import provider_error
from . import protocol
from .dialogue import Dialogue
from .model import Connection, RealtimeModel
from .protocol import Problem, RealtimeSettings
from .turns import Reply
from .views import Playback

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 8.0
# A connection that lasted this long, or gave a reply, was a success.
STABLE_SECONDS = 30

_encode = msgspec.json.Encoder().encode


class VoiceCall:
    dialogue: Dialogue
    _run: Run

    def __init__(self, model: RealtimeModel, settings: RealtimeSettings, playback: Playback) -> None:
        self.opened = False
        self.ending = False
        self.ended = False
        self.changed = Signal()
        self._model = model
        self._settings = settings
        self._playback = playback
        self._connection: Connection | None = None
        self._sending = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.error: BaseException | None = None

    async def take_steps(self, run: Run) -> None:
        self._run = run
        self.dialogue = Dialogue(run, self._settings, self._playback, self._explain)
        self._spawn(self._stay_connected())
        try:
            while not self.ending:
                await self.changed.wait()
        finally:
            self.ending = True
            await stop(self._tasks)
            self.dialogue.hang_up()
            self.ended = True
            self.changed.wake()
        if self.error:
            raise self.error

    def end(self, error: BaseException | None = None) -> None:
        self.error = self.error or error
        self.ending = True
        self.changed.wake()

    async def flush(self) -> None:
        """Send what is queued. Without a connection it is dropped, and `restore` makes up for it."""
        outbox = self.dialogue.outbox
        async with self._sending:
            while outbox and self._connection:
                await self._connection.send(_encode(outbox.popleft()))
            outbox.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.end(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_end)

    def _explain(self, problem: str) -> str:
        return self._model.explain(problem, self._run.config.model_settings)

    async def _stay_connected(self) -> None:
        run, failures = self._run, 0
        while True:
            began, replies = run.effects.now(), self.dialogue.replies_done
            try:
                await self._use_connection()
            except ModelError as error:
                lasted = run.effects.now() - began > STABLE_SECONDS + self._settings.handshake_timeout
                failures = 1 if lasted or self.dialogue.replies_done > replies else failures + 1
                if not (self.opened and error.retryable and failures <= self._settings.max_reconnects):
                    note = f" Gave up after {failures - 1} tries to reconnect." if failures > 1 else ""
                    error.args = (self._explain(str(error)) + note,)
                    run.stream.record(RealtimeSessionErrorEvent(str(error), recoverable=False))
                    raise
            if failures > 1:
                await run.effects.sleep(min(FIRST_BACKOFF * 2 ** (failures - 2), MAX_BACKOFF))

    async def _use_connection(self) -> None:
        """It ends only by raising."""
        run, dialogue, patience = self._run, self.dialogue, self._settings.handshake_timeout
        async with AsyncExitStack() as exits:
            try:
                async with asyncio.timeout(patience):
                    connection = await exits.enter_async_context(
                        self._model.connect(run.config.model_settings)
                    )
                    await self._configure(connection)
            except TimeoutError:
                raise ModelConnectionError(f"no session began within {patience:g} seconds.") from None
            restored = dialogue.restore()
            if self.opened:
                run.stream.record(RealtimeSessionReconnectEvent(restored))
            self._connection, self.opened = connection, True
            try:
                self._act()
                await self._read(connection)
            finally:
                self._connection = None
            dialogue.dropped()
        raise ModelConnectionError("the connection dropped.")

    async def _configure(self, connection: Connection) -> None:
        run = self._run
        tools = await run.offered_tools()
        update = protocol.session_update(run.instructions, tools, self._settings, run.config.model_settings)
        await connection.send(_encode(update))
        while (data := await connection.receive()) is not None:
            try:
                kind = protocol.read_frame(data).type
            except (ValueError, RecursionError) as error:
                raise ModelError(f"it does not speak the Realtime protocol: {error}") from None
            if kind == "error":
                raise provider_error(msgspec.json.decode(data))
            if kind == "session.updated":
                return
        raise ModelConnectionError("the connection closed before a session began.")

    async def _read(self, connection: Connection) -> None:
        dialogue, head = self.dialogue, self._run.stream.chain.head
        while (data := await connection.receive()) is not None:
            try:
                dialogue.receive(frame := protocol.read_frame(data))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                dialogue.report(Problem(f"a frame could not be read: {error}"))
                continue
            if dialogue.outbox or not frame.type.endswith(".delta"):
                self._act()
            await head.write(())  # Waits while the readers are behind.

    def _act(self) -> None:
        """In tasks, so that reading never waits for a tool or for a full socket."""
        while self.dialogue.calls_to_run:
            self._spawn(self._run_tools(self.dialogue.calls_to_run.pop(0)))
        if self.dialogue.outbox:
            self._spawn(self.flush())
        self.changed.wake()

    async def _run_tools(self, reply: Reply) -> None:
        # The talk may go on meanwhile, but results belong straight after their calls.
        journal = Journal((), self._run.journal)
        journal.apply(reply.message)
        try:
            await run_tool_calls(self._run.aside(journal))
        finally:
            journal.close_calls()
            reply.follow_with(results := journal.messages[1])
        assert isinstance(results, ModelRequest)
        self.dialogue.tools_done(results)
        await self.flush()
