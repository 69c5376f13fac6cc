"""Scripted models and small checks that many tests share."""

import asyncio
import json
import os
from contextlib import suppress

from headrace.messages import ModelResponse, ToolReturnPart
from headrace.testing import DeltaToolCall, FunctionModel

STALL = object()


def call(name, id=None, /, **arguments):
    return {hash((name, id)): DeltaToolCall(name, json.dumps(arguments), id)}


class Script(FunctionModel):
    """Each reply is a list of chunks. `STALL` hangs, an exception is raised, and an event is waited for."""

    def __init__(self, *replies):
        super().__init__(stream_function=self._reply)
        self.replies = [[reply] if isinstance(reply, str | dict) else reply for reply in replies]
        self.requests = []
        self.infos = []
        self.chunks_sent = 0
        self.closed = 0
        self.stalled = asyncio.Event()

    async def _reply(self, messages, info):
        self.requests.append(messages)
        self.infos.append(info)
        try:
            for chunk in self.replies[min(len(self.requests), len(self.replies)) - 1]:
                if chunk is STALL:
                    self.stalled.set()
                    await asyncio.Event().wait()
                elif isinstance(chunk, Exception):
                    raise chunk
                elif isinstance(chunk, asyncio.Event):
                    await chunk.wait()
                else:
                    self.chunks_sent += 1
                    yield chunk
        finally:
            self.closed += 1


def kinds(events):
    return [type(event).__name__.removesuffix("Event") for event in events]


def assert_valid_history(messages):
    """Every call is answered in the very next message, in order, and there is no other result."""
    expected = []
    for message in messages:
        assert [p.tool_call_id for p in message.parts if isinstance(p, ToolReturnPart)] == expected, messages
        expected = [c.tool_call_id for c in message.tool_calls] if isinstance(message, ModelResponse) else []
    assert not expected, messages


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


def open_sockets():
    links = []
    for descriptor in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {link for link in links if link.startswith("socket:")}
