"""A scripted model provider on a loopback port.

    async with Loopback(calls(("Glob", {"pattern": "*"})), text("Two ", "files.")) as server:
        agent = Agent(server.model())  # Or give `server.env` to a child process.
        ...
        assert server.requests[1].json["messages"][-1]["role"] == "tool"

A reply is a list of steps: bytes to send, `Pause`, `STALL` or `CUT`. Lists add up, so
`deltas("Hel") + [STALL]` begins an answer and falls silent. A callable is given the request, and returns
the reply. `with Loopback(...)` serves from a thread, for tests that block.
"""

import asyncio
import json
import threading
from dataclasses import dataclass, field

STALL = "stall"
"""Send nothing more, until the client leaves."""
CUT = "cut"
"""Drop the connection."""


@dataclass
class Pause:
    """Wait for some seconds, or until an `asyncio.Event` is set."""

    until: float | asyncio.Event


@dataclass
class Head:
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def events(*payloads):
    """Server-sent events in any dialect, a step for each."""
    return [
        (f"event: {p['type']}\n" if "type" in p else "").encode() + f"data: {json.dumps(p)}\n\n".encode()
        for p in payloads
    ]


def chunk(finish_reason=None, **delta):
    """One Chat Completions event."""
    return events({"id": "reply", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def deltas(*chunks, field="content"):
    return [step for piece in chunks for step in chunk(**{field: piece})]


def thinking(*chunks):
    return deltas(*chunks, field="reasoning_content")


def finish(reason="stop", usage=(10, 5)):
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return [*chunk(reason), *events({"choices": [], "usage": counts}), b"data: [DONE]\n\n"]


def text(*chunks, reason="stop", usage=(10, 5)):
    """A whole answer."""
    return deltas(*chunks) + finish(reason, usage)


def calls(*requested, usage=(10, 5)):
    """A whole reply of tool calls, each `(name, arguments)` or `(name, arguments, id)`."""
    steps = []
    for index, (name, arguments, *given_id) in enumerate(requested):
        call = {"index": index, "id": given_id[0] if given_id else f"call_{index}", "type": "function"}
        steps += chunk(tool_calls=[{**call, "function": {"name": name, "arguments": ""}}])
        encoded = arguments if isinstance(arguments, str) else json.dumps(arguments)
        steps += chunk(tool_calls=[{"index": index, "function": {"arguments": encoded}}])
    return steps + finish("tool_calls", usage)


def status(code, body="It failed.", headers=None):
    """A reply that is no stream. A string is sent as a provider's error message."""
    body = {"error": {"message": body}} if isinstance(body, str) else body
    encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
    return [Head(code, {"content-type": "application/json", **(headers or {})}), encoded]


class Loopback:
    def __init__(self, *replies, default=None, tls=None):
        """`default` answers once the replies have run out."""
        self.replies = list(replies)
        self.default = default or status(400, "The test has no reply left.")
        self.requests = []
        self.connections = 0
        """How many were ever accepted."""
        self._tls = tls
        self._open = {}

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}/v1"

    @property
    def env(self):
        return {
            "HEADRACE_MODEL": "openai-chat:test",
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "dummy-key",
        }

    def model(self, name="openai-chat:test", api_key="dummy-key"):
        from headrace.models import infer_model

        return infer_model(name, base_url=self.url, api_key=api_key)

    async def disconnected(self):
        """Returns once the client has closed every connection, or fails."""
        async with asyncio.timeout(5):
            while self._open:
                await asyncio.sleep(0.001)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)
        await asyncio.sleep(0)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop).result()

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.__aexit__(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        self._open[asyncio.current_task()] = writer
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.requests.append(request := Request(*first.split()[:2], headers, body))
                reply = self.replies.pop(0) if self.replies else self.default
                if not await self._play(reply(request) if callable(reply) else reply, reader, writer):
                    break
        except (asyncio.IncompleteReadError, OSError):
            pass
        except asyncio.CancelledError:
            writer.transport.abort()
        finally:
            writer.close()
            del self._open[asyncio.current_task()]

    async def _play(self, reply, reader, writer):
        """Whether the connection can go on."""
        started = False
        for step in [*([reply] if isinstance(reply, bytes) else filter(None, reply)), b""]:
            if step in (STALL, CUT):
                if step == STALL:
                    await reader.read()
                return False
            if isinstance(step, Pause):
                until = step.until
                await (until.wait() if isinstance(until, asyncio.Event) else asyncio.sleep(until))
                continue
            if not started:
                started, head = True, step if isinstance(step, Head) else Head()
                headers = {
                    "content-type": "text/event-stream",
                    "transfer-encoding": "chunked",
                    **head.headers,
                }
                lines = [f"HTTP/1.1 {head.status} Scripted", *(f"{k}: {v}" for k, v in headers.items())]
                writer.write("\r\n".join([*lines, "", ""]).encode())
            if isinstance(step, bytes):
                writer.write(b"%x\r\n%b\r\n" % (len(step), step))
                await writer.drain()
        return True
