"""Opens the way to a server: a process, HTTP, or an object that the program gave."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from pathlib import Path
from typing import IO, Any, Self

import httpx2
import mcp
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from pydantic import ValidationError

from ...core.tasks import in_thread
from .characters import ENCODING, MAX_MESSAGE_CHARS, Decoder
from .exchange import CURRENT
from .mending import error_for_invalid_reply
from .settings import Settings


async def open_transport(
    exits: AsyncExitStack,
    settings: Settings,
    cwd: Path,
    stderr: IO[Any],
    auth: httpx2.Auth | None,
    on_end: Callable[[], None],
) -> Any:
    """What `mcp.Client` takes. `on_end` is called once nothing more can come from the server."""
    transport: Any = settings.instance
    if settings.command:
        # Of our environment, the package passes on only a few names such as HOME and PATH.
        process = mcp.StdioServerParameters(
            command=settings.command, args=settings.args, env=settings.env, cwd=cwd, encoding=ENCODING
        )
        transport = mcp.stdio_client(process, stderr)  # type: ignore[arg-type]
    elif settings.url:
        transport = await _http_transport(exits, settings, auth, on_end)
    elif callable(transport) and not isinstance(transport, AbstractAsyncContextManager):
        transport = transport()
    if not isinstance(transport, AbstractAsyncContextManager):
        return transport  # A server in this process.
    try:
        incoming, outgoing = await exits.enter_async_context(transport)
    except AttributeError as error:  # This is how `asynccontextmanager` refuses to be entered again.
        if transport is not settings.instance:
            raise
        raise ValueError(
            "Its transport is used up. As `instance`, give a function that makes one."
        ) from error
    return nullcontext((_WatchedStream(incoming, on_end), outgoing))


async def _http_transport(
    exits: AsyncExitStack, settings: Settings, auth: httpx2.Auth | None, on_end: Callable[[], None]
) -> Any:
    # Making a client loads the certificates, and more modules.
    http = await in_thread(_HttpClient, settings, auth, on_end)
    if settings.type == "sse":
        return sse_client(
            settings.url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_MESSAGE_CHARS
        )
    return streamable_http_client(
        settings.url,
        http_client=await exits.enter_async_context(http),
        max_sse_event_size=MAX_MESSAGE_CHARS,
        keep_open_on_network_error=True,
    )


class _WatchedStream:
    """A transport's read stream. The client leaves it when it ends, but tells only the calls under way."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream, self._items = stream, aiter(stream)
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item = await anext(self._items)
        return (isinstance(item, ValidationError) and error_for_invalid_reply(item)) or item

    async def __aenter__(self) -> Self:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *raised: object) -> None:
        self._on_end()
        await self._stream.__aexit__(*raised)


class _HttpClient(httpx2.AsyncClient):
    """Tells the current exchange what became of its requests, and mends the characters of the answers."""

    def __init__(self, settings: Settings, auth: httpx2.Auth | None, on_end: Callable[[], None]) -> None:
        super().__init__(headers=settings.headers, auth=auth, timeout=httpx2.Timeout(30, read=None))
        self._is_sse = settings.type == "sse"
        self._on_end = on_end

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # A server may refuse the GET for its own messages, and the DELETE, without anything being wrong.
        exchange = CURRENT.get() if request.method == "POST" or self._is_sse else None
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError as error:
            if exchange:
                exchange.unreachable = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            self._note_failure()
            raise
        if exchange:
            exchange.http_status = response.status_code
            exchange.in_http_session = MCP_SESSION_ID in request.headers
            exchange.accepted |= response.is_success
        if response.is_error:
            self._note_failure()
        if not (response.is_success and options.get("stream")):
            return response
        headers = [(k, v) for k, v in response.headers.raw if k.lower() != b"content-encoding"]
        return httpx2.Response(
            response.status_code, headers=headers, stream=_MendedBody(response), request=request
        )

    def _note_failure(self) -> None:
        if self._is_sse:  # That transport sends nothing more after this, and leaves its callers waiting.
            self._on_end()


class _MendedBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        decoder = Decoder()
        async for chunk in self._response.aiter_bytes():
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", final=True).encode()

    async def aclose(self) -> None:
        await self._response.aclose()
