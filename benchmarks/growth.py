"""Whether our own costs grow faster than their input: `python -m benchmarks.growth [NAME...]`.

It needs Headrace installed, and Linux. Each case runs in a process of its own, at two sizes.
"""

from __future__ import annotations

import asyncio
import gc
import json
import mmap
import os
import pty
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, create_model

from headrace import Agent, AgentOptions, Client, PartDeltaEvent, Redact, query
from headrace.testing import DeltaToolCall, FunctionModel

from .harness import ROOT, model_server
from .measures import check
from .script import Script

MIB = 2**20


async def cpu_of(work: Awaitable[object]) -> float:
    start = time.process_time()
    await work
    return time.process_time() - start


def resident() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


async def read_all(agent: Agent[Any, Any], prompt: str) -> Any:
    async with agent.run_stream_events(prompt) as events:
        async for _ in events:
            pass
    assert events.result
    return events.result.output


async def text(size: int, dialect: str = "openai-chat", **options: Any) -> float:
    agent, script = Agent(f"{dialect}:test", **options), Script("text", size)
    check("output", await read_all(agent, str(script)), script.answer(dialect))
    return await cpu_of(read_all(agent, str(script))) / size * 1e6


async def subagent(size: int) -> float:
    async def delegate(messages: list[Any], info: object) -> AsyncIterator[Any]:
        task = f'{{"prompt": "{Script("text", size)}"}}'
        yield {0: DeltaToolCall("agent", task)} if len(messages) == 1 else messages[-1].parts[0].content

    parent = Agent(FunctionModel(stream_function=delegate), tools=[Agent("openai-chat:test")])
    check("output", await read_all(parent, "go"), Script("text", size).answer("openai-chat"))
    return await cpu_of(read_all(parent, "go")) / size * 1e6


async def terminal(size: int) -> float:
    """With the start-up of the command taken off."""

    def command(deltas: int) -> float:
        master, slave = pty.openpty()
        arguments = ["run", "--model", "openai-chat:test", str(Script("text", deltas))]
        process = subprocess.Popen([sys.executable, "-m", "headrace", *arguments], stdout=slave)
        os.close(slave)
        with suppress(OSError):
            while os.read(master, MIB):
                pass
        _, status, usage = os.wait4(process.pid, 0)
        check("exit status", status, 0)
        return usage.ru_utime + usage.ru_stime

    return (command(size) - min(command(200), command(200))) / size * 1e6


async def short_reply(messages: object, info: object) -> AsyncIterator[str]:
    yield "Low tide is at six. " * 20


async def append(size: int) -> float:
    """100 more events, after `size`."""
    async with Client(model=FunctionModel(stream_function=short_reply), tools=[]) as client:
        session = await client.create_session()
        while session.cursor < size:
            await session.send_and_wait("And then?")

        async def record() -> None:
            for _ in range(100):
                await session.set_model(FunctionModel(stream_function=short_reply))
                await session.read(session.cursor - 1)

        return await cpu_of(record()) / 100 * 1e6


async def prompts(size: int, resume: bool = False) -> float:
    async with Client(model=FunctionModel(stream_function=short_reply), tools=[]) as client:
        async with await client.create_session() as session:
            costs = [await cpu_of(session.send_and_wait("And then?")) for _ in range(size)]
        if not resume:
            return median(costs[-50:]) * 1e6
        costs = []
        for _ in range(9):  # One alone may meet a full garbage collection.
            costs.append(await cpu_of(client.resume_session(session.session_id)))
            async with client.sessions[session.session_id] as resumed:
                check("history", len(resumed.all_messages()), 2 * size)
        return median(costs) / (2 * size) * 1e6


async def slow_reader(size: int) -> float:
    agent, peak, deltas = Agent("openai-chat:test"), 0, 0
    await read_all(agent, str(Script("text", 2000)))
    before = resident()
    async with agent.run_stream_events(str(Script("text", size))) as events:
        async for event in events:
            deltas += type(event) is PartDeltaEvent
            if deltas % 10_000 == 0:
                await asyncio.sleep(0.05)
                peak = max(peak, resident())
    check("deltas", deltas, size - 1)
    return (peak - before) / MIB


async def many_runs(size: int, stored: bool = False) -> float:
    agent, script = Agent("openai-chat:test"), Script("text", 20)

    async def once() -> str | None:
        if not stored:
            return str(await read_all(agent, str(script)))
        messages = [
            each async for each in query(prompt=str(script), options=AgentOptions("openai-chat:test"))
        ]
        return getattr(messages[-1], "result", None)

    async with Client():  # As in a program that keeps its store open.
        marks = []
        for count in 200, size:
            for _ in range(count):
                check("output", await once(), script.answer("openai-chat"))
            marks.append(resident())
    return (marks[1] - marks[0]) / MIB


class Row(BaseModel, frozen=True):
    name: str


async def snapshots(size: int, kind: Any, item: Any = str) -> float:
    """A model that holds one collection, with a snapshot for every 4 characters."""
    words = [f"word-{number:05}" for number in range(size)]
    items = words if item is str else [{"name": word} for word in words]
    written = json.dumps({"items": dict(zip(words, items, strict=True)) if kind is dict else items})
    holder = create_model("Holder", items=(kind[str, item] if kind is dict else kind[item], ...))

    async def reply(messages: object, info: object) -> AsyncIterator[str]:
        for start in range(0, len(written), 4):
            yield written[start : start + 4]

    async def read() -> None:
        async with agent.run_stream("go") as result:
            async for snapshot in result.stream_output(debounce_by=None):
                count = len(snapshot.items)
        check("items", count, size)

    agent: Agent[Any, Any] = Agent(FunctionModel(stream_function=reply), output_type=holder)
    await read()
    return await cpu_of(read()) / size * 1e6


REDACT = [Redact(patterns=[r"sk-\w{20,}"], secrets=["hunter2"])]
PER_DELTA = "µs a delta", (2_000, 20_000)
CASES: dict[str, tuple[Callable[[int], Awaitable[float]], str, tuple[int, int]]] = {
    **{
        name: (partial(text, dialect=name), *PER_DELTA)
        for name in ("openai-chat", "openai-responses", "anthropic", "google")
    },
    "redact": (partial(text, capabilities=REDACT), *PER_DELTA),
    "sub-agent": (subagent, *PER_DELTA),
    "terminal": (terminal, "µs a delta", (28_000, 280_000)),
    "append": (append, "µs a stored event", (100, 100_000)),
    "prompt": (prompts, "µs a prompt", (100, 1_000)),
    "resume": (partial(prompts, resume=True), "µs a message", (500, 5_000)),
    **{
        f"{kind.__name__}-of-{name}": (partial(snapshots, kind=kind, item=item), "µs an item", (500, 5_000))
        for kind in (list, set, dict)
        for name, item in (("text", str), ("rows", Row))
    },
    "slow-reader": (slow_reader, "MiB more", (100_000, 1_000_000)),
    "runs": (many_runs, "MiB more", (1_000, 10_000)),
    "queries": (partial(many_runs, stored=True), "MiB more", (1_000, 10_000)),
}


def main(names: list[str]) -> None:
    with model_server() as url:
        for name in names or CASES:
            _, unit, sizes = CASES[name]
            figures = []
            for size in sizes:
                with tempfile.TemporaryDirectory() as home:
                    urls = {
                        "OPENAI_BASE_URL": f"{url}/v1",
                        "ANTHROPIC_BASE_URL": url,
                        "GOOGLE_GEMINI_BASE_URL": url,
                    }
                    env = {"HEADRACE_HOME": home, "TERM": "xterm", "PYTHONPATH": str(ROOT), **urls}
                    command = [sys.executable, "-m", "benchmarks.growth", "--one", name, str(size)]
                    figure = float(subprocess.check_output(command, cwd=home, env=env))
                figures.append(f"{figure:8.1f} at {size:<9,}")
            print(f"{name:12} {' '.join(figures)} {unit}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(asyncio.run(CASES[sys.argv[2]][0](int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
