"""One connection to a server, from the handshake until it is lost or closed. It is never opened again."""

from __future__ import annotations

import asyncio
import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import IO

import anyio
import mcp
from anyio.abc import TaskGroup
from mcp import types
from mcp.client import IncomingMessage
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ...core.tasks import Signal
from .elicitation import ToolExchange, elicit
from .exchange import CURRENT, Exchange, Silent, waiting_for_a_person
from .listing import Listing, read_listing
from .mending import mend_answer
from .oauth import user_auth
from .problems import CLOSED, Problem, problem_of
from .settings import Settings
from .transports import open_transport

MAX_STDERR_BYTES = 1 << 16
SECONDS_BETWEEN_LISTINGS = 0.1
SECONDS_BETWEEN_SUBSCRIPTIONS = 1.0
SECONDS_BETWEEN_PINGS = 5.0
PING_TIMEOUT = 5.0
MAX_SECONDS_FOR_NEW_LISTING = 5.0

logger = logging.getLogger("headrace")
# Or a server that prints a banner puts a traceback on the terminal.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())


class Connection:
    """It has its own task, as the `mcp` package must close in the task that opened it."""

    client: mcp.Client

    def __init__(
        self, name: str, settings: Settings, cwd: Path, on_listing: Callable[[Listing], None], *, probes: bool
    ) -> None:
        """With `probes`, it first asks whether the server speaks the protocol that has no handshake."""
        self.name = name
        self.settings = settings
        self.calls: list[ToolExchange] = []
        self.is_open = self.shook_hands = False
        self.problem: Problem | None = None
        """Why it is lost. It then takes no new calls."""
        self.changed = Signal()
        self._on_listing = on_listing
        self._opening = Exchange(settings.connect_timeout)
        self._changes_announced = self._changes_listed = 0
        self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._live(cwd, probes), name=f"headrace-mcp-{name}")

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds, or the connection is lost."""
        while not (self.problem or condition()):
            await self.changed.wait()

    async def opened(self) -> None:
        try:
            with self._opening.timed():
                await self.until(lambda: self.is_open)
        except Silent as error:
            self.lose(Problem(str(error)))

    def lose(self, problem: Problem) -> None:
        """Calls that are under way may still get their answers. It closes after the last of them."""
        if not self.problem:
            self._stderr.seek(max(0, self._stderr.seek(0, 2) - MAX_STDERR_BYTES))
            text = f"{problem.text}\n{self._stderr.read().decode(errors='replace')}".strip()
            self.problem = Problem(text, problem.needs_auth)
            self.changed.wake()
        if not self.calls:
            self._scope.cancel()

    def close(self, problem: Problem | None = None) -> asyncio.Task[None]:
        self.lose(problem or Problem(CLOSED))
        self._scope.cancel()  # `Task.cancel` would cut short the package's shutdown of the process.
        return self.task

    def end_call(self, call: ToolExchange) -> None:
        self.calls.remove(call)
        if self.problem:
            self.lose(self.problem)

    async def _live(self, cwd: Path, probes: bool) -> None:
        CURRENT.set(self._opening)
        with self._stderr, self._scope:
            try:
                async with AsyncExitStack() as exits:
                    await self._connect(exits, cwd, probes)
                    tasks = await exits.enter_async_context(anyio.create_task_group())
                    tasks.start_soon(self._subscribe)
                    if self.settings.command:
                        tasks.start_soon(self._ping_during_calls, tasks)
                    self._on_listing(await read_listing(self.client, self.settings))
                    self.is_open = True
                    self.changed.wake()
                    CURRENT.set(None)
                    await self._keep_listing()
            except Exception as error:
                self.lose(problem_of(error, self._opening, self.settings))
            finally:
                self.lose(Problem(CLOSED))

    async def _connect(self, exits: AsyncExitStack, cwd: Path, probes: bool) -> None:
        settings, auth = self.settings, self.settings.auth
        if settings.oauth:
            auth = user_auth(settings, lambda: waiting_for_a_person([self._opening, *self.calls]))
        client = mcp.Client(
            await open_transport(exits, settings, cwd / settings.cwd, self._stderr, auth, self._on_end),
            mode="auto" if probes else "legacy",
            validate_tool_results=False,
            message_handler=self._on_message,
            elicitation_callback=partial(elicit, self.name, self.calls) if settings.elicitation else None,
            middleware=[partial(mend_answer, self.name)],
            cache=None,
        )
        self.client = await exits.enter_async_context(client)
        self.shook_hands = True

    def _on_end(self) -> None:
        # While it opens, the request that fails tells more. The older HTTP transport fails none.
        if self.is_open or self.settings.type == "sse":
            self.close(problem_of(Exception(CLOSED), CURRENT.get() or self._opening, self.settings))

    async def is_gone(self, exchange: Exchange) -> bool:
        """After a request failed: whether that was for want of a server, or of the session that we had."""
        if not (exchange.in_http_session and exchange.http_status in (400, 404)):
            return exchange.unreachable
        # Many servers answer 400 for a session that they do not know, and any may for one bad request.
        await self._answers_ping(ping := Exchange(self.settings.connect_timeout))
        return ping.http_status in (400, 404)

    async def lose_if_hung(self) -> None:
        """After a call timed out. If the server answers a ping, only that tool was slow."""
        if not await self._answers_ping(Exchange(PING_TIMEOUT)):
            self.lose(Problem("It answered neither a call nor a ping."))

    async def _answers_ping(self, ping: Exchange) -> bool:
        """An error counts as an answer, since the protocol without a handshake has no ping."""
        try:
            with ping.timed():
                await self.client.session.send_ping()
        except Exception as error:
            return not isinstance(error, Silent)
        return True

    async def _ping_during_calls(self, tasks: TaskGroup) -> None:
        """A dead server's stdout stays open while a child of it lives. Only a write then shows the death."""
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_PINGS)
            if self.calls:  # A busy server may answer late, so the ping has no time limit.
                tasks.start_soon(self._answers_ping, Exchange(math.inf))

    # Changes to what it offers.

    def list_again(self) -> None:
        self._changes_announced += 1
        self.changed.wake()

    async def listing_is_current(self) -> None:
        """A call that adds a tool waits for this, so that the model's very next request has the tool."""
        announced = self._changes_announced
        with anyio.move_on_after(MAX_SECONDS_FOR_NEW_LISTING):
            await self.until(lambda: self._changes_listed >= announced)

    async def _on_message(self, message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification | types.ResourceListChangedNotification):
            self.list_again()

    async def _subscribe(self) -> None:
        """In the protocol that has no handshake, a server announces changes only to those who ask."""
        CURRENT.set(None)
        offered = self.client.server_capabilities
        tools, resources = (bool(each and each.list_changed) for each in (offered.tools, offered.resources))
        delay = SECONDS_BETWEEN_SUBSCRIPTIONS
        while (tools or resources) and self.client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            try:
                async with self.client.listen(
                    tools_list_changed=tools, resources_list_changed=resources
                ) as changes:
                    if self.is_open:
                        self.list_again()  # Nobody was told of a change before this.
                    async for _ in changes:
                        pass  # `_on_message` gets them too.
            except (SubscriptionLost, ConnectionClosedError):
                self.list_again()  # This also finds out whether the server is still there.
            except Exception:
                delay *= 2
            await asyncio.sleep(delay)

    async def _keep_listing(self) -> None:
        while True:
            while self.problem or self._changes_listed == self._changes_announced:
                await self.changed.wait()
            announced = self._changes_announced
            try:
                with (exchange := Exchange(self.settings.connect_timeout)).timed():
                    self._on_listing(await read_listing(self.client, self.settings))
            except Exception as error:
                if await self.is_gone(exchange):
                    self.lose(problem_of(error, exchange, self.settings))
                elif not self.problem:
                    logger.warning("The MCP server %r did not list its tools. The old list stays.", self.name)
            self._changes_listed = announced
            self.changed.wake()
            await asyncio.sleep(SECONDS_BETWEEN_LISTINGS)
