"""Reading bodies, and writing JSON and server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.tasks import stop
from .refusals import Refusal

T = TypeVar("T")


def parse(text: bytes | str, shape: type[T]) -> T:
    if isinstance(text, bytes):
        text = text.removeprefix(b"\xef\xbb\xbf")
    try:
        return msgspec.json.decode(text.strip() or "{}", type=shape)
    except (ValueError, RecursionError) as error:
        raise _unreadable(error) from None


def convert(value: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> Refusal:
    return Refusal(400, f"Cannot read the request: {str(error)[:300]}")


async def read_body(request: Request, shape: type[T], limit: int) -> T:
    too_large = Refusal(413, f"The body is larger than the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > limit:
            raise too_large
        body += chunk
    return parse(bytes(body), shape)


def json_response(content: Any, status: int = 200) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    elif status in (429, 503):
        headers["retry-after"] = "1"
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def any_ends(tasks: Iterable[asyncio.Task[None]], seconds: float) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


class EventStream(Response):
    """Sends each chunk as it comes, and a comment now and then. It owns nothing but `chunks`."""

    media_type = "text/event-stream"

    def __init__(
        self, chunks: AsyncGenerator[bytes], heartbeat: float, headers: Mapping[str, str] | None = None
    ) -> None:
        self.chunks = chunks
        self.heartbeat = heartbeat
        self.may_go_on: Callable[[], Awaitable[bool]] | None = None
        """It is asked at each heartbeat."""
        self.init_headers(
            {
                "cache-control": "no-cache, no-store, no-transform",
                "x-accel-buffering": "no",
                **(headers or {}),
            }
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write() -> None:
            async with aclosing(self.chunks):
                async for chunk in self.chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    del chunk  # The next one may be long in coming.

        async def until_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        # The first comment makes proxies pass the headers on.
        comment = {"type": "http.response.body", "body": b":\n\n", "more_body": True}
        with suppress(OSError):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send(comment)
            tasks = writer, _ = asyncio.create_task(write()), asyncio.create_task(until_left())
            try:
                while not await any_ends(tasks, self.heartbeat):
                    if self.may_go_on and not await self.may_go_on():
                        await stop(tasks)
                        await send({"type": "http.response.body"})
                        return
                    await send(comment)
            finally:
                await stop(tasks)
            if not writer.cancelled():
                if error := writer.exception():
                    raise error
                await send({"type": "http.response.body"})
