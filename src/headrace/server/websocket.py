"""A session's events one way, and commands the other."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from ..core.store import SessionInfo
from ..core.tasks import stop
from .commands import Abort, Answer, Refusal, Send
from .hub import Hub
from .wire import convert, parse

SUBPROTOCOL = "headrace"
SERVICE_RESTART = 1012
_COMMANDS: Any = Send | Abort | Answer


async def converse(socket: WebSocket, hub: Hub, info: SessionInfo, after: int) -> None:
    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope.get("subprotocols", ()) else None)
    tasks = (
        asyncio.create_task(_show(socket, hub, info, after)),
        asyncio.create_task(_obey(socket, hub, info)),
    )
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(tasks)
    # Starlette raises RuntimeError for a socket that has been closed.
    with suppress(WebSocketDisconnect, RuntimeError):
        done.pop().result()
        await socket.close(SERVICE_RESTART)


async def _show(socket: WebSocket, hub: Hub, info: SessionInfo, after: int) -> None:
    async with hub.feed(info) as feed:
        while batch := await feed.read(after):
            after = batch.cursor
            await socket.send_text(batch.message())


async def _obey(socket: WebSocket, hub: Hub, info: SessionInfo) -> None:
    limit = hub.limits.max_body_bytes
    while (frame := await socket.receive())["type"] == "websocket.receive":
        text, id = frame.get("text") or frame.get("bytes") or "", None
        try:
            if len(text) > limit:
                raise Refusal(413, f"The message is larger than the limit of {limit} bytes.")
            fields = parse(text, dict[str, Any])
            id = fields.pop("id", None)
            command = convert(fields, _COMMANDS)
            reply: dict[str, Any] = {"type": "ack", "id": id, **await hub.do(info, command)}
        except Exception as error:
            refusal = Refusal.of(error)
            reply = {"type": "error", "id": id, "status": refusal.status, "error": str(refusal)}
        await socket.send_text(msgspec.json.encode(reply).decode())
