"""Runs a tool loop, writes down all that it is told, and kills itself after a given number of moments."""

import asyncio
import itertools
import json
import os
import signal
import sys

from headrace import Client
from headrace.testing import DeltaToolCall, FunctionModel

moments = itertools.count()


def moment(*fact):
    os.write(1, json.dumps(fact).encode() + b"\n")
    if next(moments) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)


async def work(step: int):
    moment("ran", step)
    await asyncio.sleep(0.001 * (step % 2))
    return f"result {step}"


async def reply(messages, info):
    for word in "Working ", "on ", "it.":
        moment("chunk")
        yield word
        await asyncio.sleep(0)
    if len(messages) < 5:
        for step in len(messages), len(messages) + 1:
            yield {step: DeltaToolCall("work", json.dumps({"step": step}), f"call-{step}")}


async def main():
    async with Client(tools=[work], builtin_tools=False) as client:
        session = await client.create_session(
            model=FunctionModel(stream_function=reply), session_id=sys.argv[1], streaming=True
        )
        session.on(lambda event: moment("saw", event.to_dict()))
        for prompt in "first", "second":
            await session.send(prompt)
            moment("sent", prompt)
        await session.send_and_wait("third")


asyncio.run(main())
