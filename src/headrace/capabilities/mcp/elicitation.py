"""A server asks the user something in the middle of a call. This finds whose call it is."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from mcp import types

from ...core.context import RunContext
from ...core.run import run_of
from ...core.tasks import stop
from .exchange import CURRENT, Exchange, waiting_for_a_person
from .forms import fill_in

logger = logging.getLogger("headrace")


class ToolExchange(Exchange):
    """An exchange for a tool call, which can report progress and ask the call's user."""

    def __init__(self, seconds: float, ctx: RunContext[Any]) -> None:
        super().__init__(seconds)
        self.ctx = ctx
        self.has_ended = False
        self.went_unanswered = False
        self._one_question = asyncio.Lock()
        self._asking: list[asyncio.Task[types.ElicitResult]] = []

    async def report_progress(self, progress: float, total: float | None, message: str | None) -> None:
        if not self.has_ended:
            self.restart_clock()
            await self.ctx.report_progress(message or f"{progress:g}" + (f"/{total:g}" if total else ""))

    def is_asking(self) -> bool:
        return not all(task.done() for task in self._asking)

    async def ask(self, server: str, request: types.ElicitRequestParams) -> types.ElicitResult | None:
        """None if the call ends first."""

        async def in_turn() -> types.ElicitResult:
            async with self._one_question:
                answer = await fill_in(self.ctx, server, request)
            self.went_unanswered |= answer.action == "cancel"
            return answer

        if self.has_ended:
            return None
        self._asking.append(task := asyncio.create_task(in_turn()))
        try:
            await asyncio.wait([task])
        finally:
            await stop([task])  # The server may have withdrawn its request.
        if task.cancelled():
            return None
        return types.ElicitResult(action="cancel") if task.exception() else task.result()

    async def end(self) -> None:
        """Closes its questions. What the user's handler raised fails the run, unknown to the server."""
        self.has_ended = True
        await stop(self._asking)
        for task in self._asking:
            if not task.cancelled():
                task.result()


async def elicit(
    server: str, under_way: list[ToolExchange], context: object, params: types.ElicitRequestParams
) -> types.ElicitResult:
    # Over stdio, the protocol with a handshake does not say which call a request belongs to.
    current = CURRENT.get()
    # A call that is not asking yet comes first, as two questions at once are most likely for two calls.
    calls = [current] if isinstance(current, ToolExchange) else sorted(under_way, key=ToolExchange.is_asking)
    if len({run_of(call.ctx).root.conversation for call in calls}) > 1:
        logger.warning(
            "The MCP server %r asked a question during the calls of several conversations.", server
        )
        for call in calls:
            call.went_unanswered = True
    else:
        with waiting_for_a_person(calls):
            for call in calls:
                if answer := await call.ask(server, params):
                    return answer
    return types.ElicitResult(action="cancel")
