"""A `Connection` over aiohttp, which is slow to import."""

from __future__ import annotations

from contextlib import suppress

import aiohttp


class Socket:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket

    async def send(self, frame: bytes) -> None:
        with suppress(aiohttp.ClientError, OSError):  # The reader finds out too, and reconnects.
            await self._socket.send_frame(frame, aiohttp.WSMsgType.TEXT)

    async def receive(self) -> str | bytes | None:
        message = await self._socket.receive()
        return message.data if message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY) else None
