"""Keeps one server connected, and makes its calls. A call that may have arrived is never sent again."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import anyio
import mcp
from mcp.shared.exceptions import ConnectionClosedError

from ...core.context import RunContext
from ...core.tasks import Signal, join
from ...exceptions import ToolError
from .connection import Connection
from .elicitation import ToolExchange
from .exchange import Silent
from .listing import Listing
from .problems import CLOSED, Problem, problem_of
from .results import cut
from .settings import Settings

T = TypeVar("T")
Status: TypeAlias = Literal["pending", "connected", "failed", "needs-auth"]

FIRST_BACKOFF = 0.25
MAX_BACKOFF = 10.0
MAX_RECONNECTS = 5
"""How many times in a row it is tried unasked. After that, only a prompt or a call has it tried again."""
STABLE_SECONDS = 60.0
UNKNOWN_EFFECTS = "\nThe call may have had some of its effects, or none."


class Server:
    def __init__(self, name: str, settings: Settings, cwd: Path, on_status: Callable[[Server], None]) -> None:
        self.name = name
        self.settings = settings
        self.status: Status = "pending"
        self.error: str | None = None
        """It is not masked yet."""
        self.listing = Listing()
        """The latest. It outlasts a connection, so that the model's tools do not come and go."""
        self._cwd = cwd
        self._on_status = on_status
        self._connection: Connection | None = None
        self._unclosed: list[Connection] = []
        """The one in use, and lost ones that are finishing their calls."""
        self._probes = settings.type != "sse"
        self._failures = 0
        self._is_connecting = True
        self._is_resting = False
        self._wanted, self._changed = Signal(), Signal()
        self.task = asyncio.create_task(self._keep_connected(), name=f"headrace-mcp-{name}")

    async def first_attempt(self) -> None:
        while self.status == "pending" and not self.error:
            await self._changed.wait()

    async def ready(self) -> None:
        """Wait for the connection that is being made. A failed server is tried again, if that is due."""
        if self._is_resting:
            self._is_resting, self._is_connecting = False, True
            self._wanted.wake()
        while self._is_connecting or (self._connection and self._connection.problem):
            await self._changed.wait()

    def _set_status(self, status: Status, problem: Problem | None = None) -> None:
        earlier, self.status, self.error = self.status, status, problem.text if problem else None
        self._is_connecting = status == "pending"
        self._changed.wake()
        if status != earlier:
            self._on_status(self)

    async def _keep_connected(self) -> None:
        clock = asyncio.get_running_loop().time
        reconnects = False
        try:
            while True:
                connection = await self._connect()
                if connection.is_open:
                    self._connection, reconnects, since = connection, True, clock()
                    self._set_status("connected")
                    await connection.until(lambda: False)
                    self._connection = None
                    if clock() - since > STABLE_SECONDS:
                        self._failures = 0
                problem = connection.problem
                assert problem
                self._failures += 1
                reconnects &= self._failures <= MAX_RECONNECTS and not problem.needs_auth
                if reconnects:
                    self._set_status("pending", problem)
                else:
                    self._set_status("needs-auth" if problem.needs_auth else "failed", problem)
                await asyncio.sleep(_backoff(self._failures))
                self._is_resting = not reconnects
                while self._is_resting:
                    await self._wanted.wait()
        finally:
            self._connection, self._is_connecting, self._is_resting = None, False, False
            self._changed.wake()
            await join([each.close() for each in self._unclosed])

    async def _connect(self) -> Connection:
        first = await self._open(self._probes)
        ended = first.problem and first.problem.text.startswith(CLOSED) and not first.shook_hands
        if not (ended and self._probes and self.settings.command):
            return first
        # Some older servers exit when anything comes before the handshake.
        second = await self._open(probes=False)
        self._probes = not second.is_open
        return second

    async def _open(self, probes: bool) -> Connection:
        def take(listing: Listing) -> None:
            self.listing = listing

        if self.settings.command:  # Two copies of a program may not get on, as over a port or a lock.
            await join([each.task for each in self._unclosed])
        connection = Connection(self.name, self.settings, self._cwd, take, probes=probes)
        self._unclosed = [*(each for each in self._unclosed if not each.task.done()), connection]
        await connection.opened()
        return connection

    async def request(
        self, ctx: RunContext[object], send: Callable[[mcp.Client, ToolExchange], Awaitable[T]]
    ) -> T:
        """Raises `ToolError` for whatever goes wrong with the server."""
        may_resend = True
        while True:
            with anyio.move_on_after(max(self.settings.call_timeout, self.settings.connect_timeout)):
                await self.ready()
            if not (connection := self._connection):
                raise self._failure(ctx, f"is not connected, so the call was not made. {self.error or ''}")
            connection.calls.append(call := ToolExchange(self.settings.call_timeout, ctx))
            try:
                with call.timed():
                    result = await send(connection.client, call)
            except Exception as error:
                problem = problem_of(error, call, self.settings)
                if await connection.is_gone(call):
                    connection.lose(problem)
                    if may_resend and not call.accepted:
                        may_resend = False
                        continue
                elif problem.needs_auth and not connection.problem:
                    self._set_status("needs-auth", problem)  # It stays open: other calls may be allowed.
                elif isinstance(error, ConnectionClosedError):
                    connection.list_again()  # This finds out whether the server is still there.
                elif isinstance(error, Silent):
                    await connection.lose_if_hung()
                unreadable = isinstance(error, mcp.MCPError) and error.code == mcp.types.PARSE_ERROR
                effects = UNKNOWN_EFFECTS * (unreadable or isinstance(error, ConnectionClosedError | Silent))
                raise self._failure(ctx, f"failed. {problem.text}{effects}") from error
            finally:
                connection.end_call(call)
                await call.end()
            if not connection.problem:
                self._failures = 0
                self._set_status("connected")
            await connection.listing_is_current()
            return result

    def _failure(self, ctx: RunContext[object], text: str) -> ToolError:
        return ToolError(cut(self.settings.without_credentials(f"The MCP server {self.name!r} {text}"), ctx))


def _backoff(failures: int) -> float:
    if failures <= 1:
        return 0
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 2, 16), MAX_BACKOFF) * random.uniform(0.75, 1)
