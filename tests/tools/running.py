"""Runs tool calls through a real agent."""

import json
import os

from headrace import Agent
from headrace.messages import ToolReturnPart
from headrace.testing import DeltaToolCall, FunctionModel


def scripted(*steps):
    """A step is `(tool, arguments)`, a list of those for one turn, or a function to call in between."""
    waiting = list(steps)

    async def reply(messages, info):
        while waiting and callable(waiting[0]):
            waiting.pop(0)()
        if not waiting:
            yield "done"
            return
        step = waiting.pop(0)
        for index, (name, arguments) in enumerate(step if isinstance(step, list) else [step]):
            yield {index: DeltaToolCall(name, json.dumps(arguments))}

    return FunctionModel(stream_function=reply)


def agent_for(cwd, *steps, **options):
    return Agent(scripted(*steps), cwd=cwd, **{"builtin_tools": True} | options)


async def run(cwd, *steps, **options):
    result = await agent_for(cwd, *steps, **options).run("go")
    return [p for message in result.all_messages() for p in message.parts if isinstance(p, ToolReturnPart)]


async def use(cwd, tool, /, **arguments):
    """One approved call."""
    (result,) = await run(cwd, (tool, arguments), allowed_tools=[tool])
    return result


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def group_is_gone(pgid):
    try:
        os.killpg(int(pgid), 0)
    except ProcessLookupError:
        return True
    return False
