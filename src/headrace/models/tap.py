"""Handles a live reply's reads in the socket's own callback.

A live stream brings one token a read, and waking a task for each costs more than parsing it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from aiohttp import StreamReader


def _sole_chunk(data: bytes) -> bytes | None:
    """The payload, if `data` is exactly one HTTP chunk and not the last."""
    size, _, rest = data.partition(b"\r\n")
    payload = rest[:-2]
    return payload if payload and size.lower() == b"%x" % len(payload) and rest.endswith(b"\r\n") else None


class Tap(asyncio.Protocol):
    """Stands between a connection and aiohttp until there is cause to wait."""

    __slots__ = ("_between_chunks", "_content", "_inner", "_take", "_transport", "bytes_read", "ended")

    def __init__(
        self, transport: asyncio.Transport, content: StreamReader, take: Callable[[bytes], bool]
    ) -> None:
        """`take` is given each piece of the body, and returns whether to go on."""
        inner = transport.get_protocol()
        assert isinstance(inner, asyncio.Protocol)
        self._transport, self._inner, self._content, self._take = transport, inner, content, take
        self._between_chunks = False
        self.bytes_read = 0
        """How much of `content` was read here."""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        transport.set_protocol(self)

    def remove(self) -> None:
        if not self._transport.is_closing() and self._transport.get_protocol() is self:
            self._transport.set_protocol(self._inner)
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self.ended.done():
            self._inner.data_received(data)
            return
        payload = _sole_chunk(data)
        try:
            # Between two chunks, a whole one would leave aiohttp as it is, so aiohttp need not see it.
            if not (self._take(payload) if payload and self._between_chunks else self._unpack(data, payload)):
                self.remove()
        except Exception as error:
            self.ended.set_exception(error)
            self.remove()

    def _unpack(self, data: bytes, payload: bytes | None) -> bool:
        self._inner.data_received(data)
        content = self._content
        if content.is_eof() or content.exception():
            return False
        received = content.total_bytes
        piece = content.read_nowait()
        self.bytes_read += len(piece)
        self._between_chunks = piece == payload  # Which also shows that the body is not compressed.
        # Reading can make aiohttp unpack more, which is then for the task.
        return (not piece or self._take(piece)) and content.total_bytes == received and not content.is_eof()

    def eof_received(self) -> bool | None:
        self.remove()
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.remove()
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
