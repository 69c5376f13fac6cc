"""A session's events one way, and commands the other."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from ..core.store import SessionInfo
from ..core.tasks import stop
from ..sessions import commands
from ..sessions.events import SessionEvent
from . import bodies
from .access import batches, find
from .auth import Caller
from .hub import Hub
from .refusals import Refusal
from .wire import any_ends, convert, parse

SUBPROTOCOL = "headrace"
POLICY_VIOLATION = 1008
SERVICE_RESTART = 1012
_ANSWERS: Any = bodies.Permission | bodies.Result
_COMMANDS: Any = (
    bodies.Message | commands.Abort | commands.Withdraw | commands.Rewind | commands.RewindFiles | _ANSWERS
)


async def converse(
    socket: WebSocket,
    hub: Hub,
    caller: Caller,
    info: SessionInfo,
    after: int,
    admitted: Callable[[], Awaitable[bool]],
) -> None:
    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
    tasks = (
        asyncio.create_task(_show(socket, hub, caller, info, after)),
        asyncio.create_task(_obey(socket, hub, caller, info.session_id, admitted)),
    )
    try:
        while not await any_ends(tasks, hub.limits.heartbeat) and await admitted():
            pass
    finally:
        await stop(tasks)
    # Starlette raises RuntimeError for a socket that has been closed.
    with suppress(WebSocketDisconnect, RuntimeError):
        for task in tasks:
            if not task.cancelled():
                task.result()
        await socket.close(POLICY_VIOLATION if tasks[0].cancelled() else SERVICE_RESTART)


async def _show(socket: WebSocket, hub: Hub, caller: Caller, info: SessionInfo, after: int) -> None:
    async with aclosing(batches(hub, caller, hub.feed(info), after, _message)) as stream:
        async for message in stream:
            await socket.send_text(message)


def _message(events: list[SessionEvent]) -> str:
    return (b'{"type":"events","events":[%b]}' % b",".join([e.to_json() for e in events])).decode()


async def _obey(
    socket: WebSocket, hub: Hub, caller: Caller, session_id: str, admitted: Callable[[], Awaitable[bool]]
) -> None:
    limit = hub.limits.max_body_bytes
    while (frame := await socket.receive())["type"] == "websocket.receive" and await admitted():
        text, id = frame.get("text") or frame.get("bytes") or "", None
        try:
            if len(text) > limit:
                raise Refusal(413, f"The message is larger than the limit of {limit} bytes.")
            fields = parse(text, dict[str, Any])
            id = fields.pop("id", None)
            body = convert(fields, _COMMANDS)
            info = await find(hub, caller, session_id, staff_too=isinstance(body, _ANSWERS))
            result = await hub.do(info, bodies.command_of(body, caller))
            reply: dict[str, Any] = {"type": "ack", "id": id, **result}
        except Exception as error:
            refusal = Refusal.of(error)
            reply = {"type": "error", "id": id, "status": refusal.status, "error": str(refusal)}
        await socket.send_text(msgspec.json.encode(reply).decode())
