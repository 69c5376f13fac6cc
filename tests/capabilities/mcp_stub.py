"""An MCP server that knows only the handshake, and does what a test tells it to.

Run as a program, it speaks stdio. `HttpStub` is the same server over HTTP, with sessions.
"""

import json
import os
import subprocess
import sys
import time

NO_METHOD = {"error": {"code": -32601, "message": "Method not found"}}
SCHEMA = {"type": "object", "properties": {"ctx": {"$ref": "#/nowhere"}}}


def stub(*tools, answers=None, hello=None, fussy=False, **settings):
    """Its settings. A tool is a name or a whole listing, and `answers` are results by their method."""
    script = {"tools": tools, "answers": answers or {}, "hello": hello or {}, "fussy": fussy}
    return {"command": sys.executable, "args": ["-S", "-P", __file__, json.dumps(script)], **settings}


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def answer(script, request):
    method, params, tools = request["method"], request.get("params") or {}, script["tools"]
    if method in script["answers"]:
        return {"result": script["answers"][method]}
    if method == "initialize":
        hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, **script["hello"]}
        return {"result": {"serverInfo": {"name": "old", "version": "1"}, **hello}}
    if method == "tools/list":  # A tool a page.
        at = int(params.get("cursor", 0))
        page = [{"name": t, "inputSchema": SCHEMA} if isinstance(t, str) else t for t in tools[at : at + 1]]
        return {"result": {"tools": page, **({"nextCursor": str(at + 1)} if tools[at + 1 :] else {})}}
    if method == "tools/call":
        arguments = params.get("arguments", {})
        return {"result": text(json.dumps(arguments) if params["name"] == "echo" else params["name"])}
    return {"result": {}} if method == "ping" else NO_METHOD


def serve_stdio(script):
    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    with open("pid", "w") as file:
        file.write(str(os.getpid()))
    if os.path.exists("broken"):
        sys.exit("the database is down")
    print("Starting up!", flush=True)
    for message in map(json.loads, sys.stdin):
        method, id, params = message.get("method"), message.get("id"), message.get("params") or {}
        tool, arguments = params.get("name"), params.get("arguments")
        if tool:
            with open("calls", "a") as file:
                print(tool, file=file)
        if method == "server/discover" and script["fussy"]:
            sys.exit("expected initialize")
        elif tool == "die":
            sys.exit("out of memory")
        elif tool == "orphan":  # Its child holds its stdout, until nobody reads that.
            wait = "import select; poll = select.poll(); poll.register(1, 0); poll.poll(60_000)"
            subprocess.Popen([sys.executable, "-S", "-c", wait], stdin=subprocess.DEVNULL)
            sys.exit("out of memory")
        elif tool == "block":
            time.sleep(arguments["seconds"])
            send(id=id, result=text("unblocked"))
        elif tool == "write":
            print(arguments["text"].replace("ID", str(id)), end="", flush=True)
            if arguments.get("then") == "exit":
                sys.exit()
        elif tool == "ask":
            send(id=f"for-{id}", method="elicitation/create", params=arguments)
            if "then" in arguments:
                while not os.path.exists("seen"):
                    time.sleep(0.005)
                if arguments["then"] == "die":
                    sys.exit()
                send(method="notifications/cancelled", params={"requestId": f"for-{id}"})
        elif not method:
            send(id=int(id.removeprefix("for-")), result=text(json.dumps(message.get("result"))))
        elif id is not None and tool != "hang":
            if tool == "become":
                script["tools"] = arguments["tools"]
                send(method="notifications/tools/list_changed")
            send(id=id, **answer(script, message))


class HttpStub:
    """`interfere` is asked first about each call, and may give the response."""

    def __init__(self, *tools, answers=None, stale_status=404, as_events=False):
        self.script = {"tools": tools, "answers": answers or {}, "hello": {}}
        self.stale_status, self.as_events = stale_status, as_events
        self.sessions, self.calls, self.port = set(), [], 0
        self.refusal = self.interfere = None
        self.hung_sessions = set()

    async def __aenter__(self):
        from aiohttp import web

        app = web.Application()
        app.router.add_post("/mcp", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.settings = {"url": f"http://127.0.0.1:{self.port}/mcp"}
        return self

    async def __aexit__(self, *_):
        self.sessions.clear()
        await self._runner.cleanup()

    async def _handle(self, request):
        import asyncio

        from aiohttp import web

        message, session = await request.json(), request.headers.get("mcp-session-id")
        if self.refusal:
            return web.Response(status=self.refusal)
        if message["method"] == "initialize":
            self.sessions.add(session := os.urandom(8).hex())
        if session not in self.sessions:
            return web.Response(status=self.stale_status if session else 400)
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "tools/call":
            self.calls.append(message["params"]["name"])
            if self.interfere and (response := await self.interfere(request)) is not None:
                return response
        while session in self.hung_sessions and request.transport:
            await asyncio.sleep(0.005)
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer(self.script, message)})
        body = body.encode().replace(b"BAD_BYTE", b"\xff")
        response = web.Response(
            body=b"data: %b\n\n" % body if self.as_events else body,
            content_type="text/event-stream" if self.as_events else "application/json",
            headers={"mcp-session-id": session},
        )
        response.enable_compression()
        return response


if __name__ == "__main__":
    serve_stdio(json.loads(sys.argv[1]))
