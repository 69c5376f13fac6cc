"""A realtime server on a loopback port. It checks every frame that it gets against OpenAI's own types."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import cache

from aiohttp import web
from pydantic import BaseModel, TypeAdapter

from headrace.realtime import OpenAIRealtimeModel


@cache
def client_event():
    from openai.types.realtime import RealtimeClientEvent

    return TypeAdapter(RealtimeClientEvent)


def assert_no_unknown_fields(value):
    if isinstance(value, BaseModel):
        assert not value.model_extra
        value = [field for _, field in value]
    if isinstance(value, list):
        for item in value:
            assert_no_unknown_fields(item)


class Server:
    def __init__(self, talk):
        self.talk = talk
        self.requests = []
        self.frames = []
        self.refusal = None

    def model(self):
        return OpenAIRealtimeModel("openai:gpt-realtime", base_url=self.url, api_key="dummy-key")

    def sent(self, kind):
        return [frame for frame in self.frames if frame["type"] == kind]

    async def receive(self, socket):
        message = await socket.receive()
        if message.type is not web.WSMsgType.TEXT:
            return None
        self.frames.append(json.loads(message.data))
        return message.data

    async def handle(self, request):
        self.requests.append(request)
        if self.refusal:
            return self.refusal()
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await self.talk(self, socket)
        return socket


@asynccontextmanager
async def serving(talk):
    server = Server(talk)
    runner = web.ServerRunner(web.Server(server.handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()
    for frame in server.frames:
        assert_no_unknown_fields(client_event().validate_python(frame))


def scripted(model):
    """A `ScriptedRealtimeModel` behind the socket. Its `drop()` cuts the TCP connection."""

    async def talk(server, socket):
        async def speak():
            while (frame := await connection.receive()) is not None:
                await socket.send_str(frame.decode())
            server.requests[-1].transport.close()

        async with model.connect({}) as connection:
            speaking = asyncio.create_task(speak())
            while data := await server.receive(socket):
                await connection.send(data.encode())
            speaking.cancel()
            await asyncio.gather(speaking, return_exceptions=True)

    return talk


def answering(**answers):
    """Answers each frame with the frames under the last word of its type. A list of lists goes in turn."""
    answers = {"update": [{"type": "session.updated"}]} | answers

    async def talk(server, socket):
        while data := await server.receive(socket):
            kind = json.loads(data)["type"]
            frames = answers.get("item" if "item.create" in kind else kind.rpartition(".")[2], [])
            for frame in frames.pop(0) if frames and isinstance(frames[0], list) else frames:
                if frame is None:
                    return
                await socket.send_str(frame if isinstance(frame, str) else json.dumps(frame))

    return talk
