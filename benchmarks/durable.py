"""Durable runs: the cost of a step, and how long a token takes to reach a viewer in another process.

`python -m benchmarks.durable [ENGINE ...]` needs each engine's extra, and `temporal` on PATH. A step is a
model request or a tool call. Its time is wall time, since the engine's server does part of the work.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from uuid import uuid4

import headrace
from headrace.exceptions import SessionNotFound

from . import tools
from .harness import ROOT, model_server
from .measures import check
from .report import number
from .script import Script

ENGINES = {"temporal": "temporalio", "dbos": "dbos", "prefect": "prefect"}
QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
}
DIALECT, STORE, LIVE = "openai-chat", "sessions.db", "live"
REPEATS, RATE = 3, 50


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def engine_server(engine: str, folder: Path) -> Iterator[dict[str, str]]:
    """Starts it on a loopback port. Gives the whole environment for a program that uses it."""
    port = _free_port()
    env = QUIET | {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT)}
    if engine == "dbos":
        yield env
        return
    if engine == "temporal":
        env["TEMPORAL_ADDRESS"] = f"127.0.0.1:{port}"
        command = ["temporal", "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    else:
        env |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--no-services"]
        command += ["--host", "127.0.0.1"]
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen([*command, "--port", str(port)], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 100
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{engine} did not start:\n{(folder / 'server.log').read_text()}")
                time.sleep(0.1)
            yield env
        finally:
            server.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


# The worker. Each engine gives a function that runs `work` as a workflow.

agents: dict[str, Any] = {}
arrivals: list[float] = []
empty_step: Callable[[], Awaitable[None]]


async def nothing() -> None:
    pass


async def work(agent: str, prompt: str, size: int) -> str:
    if agent in agents:
        return str((await agents[agent].run(prompt)).output)
    for _ in range(2 * size + 1):
        await empty_step()
    return ""


async def note_arrivals(ctx: Any, events: Any) -> AsyncIterator[Any]:
    async for event in events:
        if event.event_kind in ("part_start", "part_delta"):
            arrivals.append(time.time())
        yield event


def make_agents(durability: Any) -> None:
    capabilities = {
        "plain": [],
        "durable": [durability()],
        "stored": [durability(store=STORE)],
        LIVE: [durability(store=STORE, session_id=LIVE, live_processors=[note_arrivals])],
    }
    limits = headrace.UsageLimits(request_limit=None)
    for name, each in capabilities.items():
        options = {"name": name, "tools": [tools.look_up], "usage_limits": limits}
        agents[name] = headrace.Agent(f"{DIALECT}:test", capabilities=each, **options)


class Work:
    async def run(self, agent: str, prompt: str, size: int) -> str:
        return await work(agent, prompt, size)


@asynccontextmanager
async def on_temporal() -> AsyncIterator[Any]:
    from datetime import timedelta

    from temporalio import activity, client, worker, workflow

    from headrace.durable.temporal import AgentPlugin, TemporalDurability

    global empty_step
    make_agents(TemporalDurability)
    empty_step = partial(workflow.execute_activity, "nothing", start_to_close_timeout=timedelta(minutes=1))
    workflow.run(Work.run)
    server = await client.Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with worker.Worker(
        server,
        task_queue="benchmark",
        workflows=[workflow.defn(sandboxed=False)(Work)],  # It could not import a class defined this late.
        activities=[activity.defn(nothing)],
        plugins=[AgentPlugin(*(agent for name, agent in agents.items() if name != "plain"))],
    ):
        yield lambda *args: server.execute_workflow("Work", args=args, id=uuid4().hex, task_queue="benchmark")


@asynccontextmanager
async def on_dbos() -> AsyncIterator[Any]:
    from dbos import DBOS

    from headrace.durable.dbos import DBOSDurability

    global empty_step
    make_agents(DBOSDurability)
    empty_step, run = DBOS.step()(nothing), DBOS.workflow()(work)
    DBOS(config={"name": "benchmark", "system_database_url": "sqlite:///dbos.sqlite", "enable_otlp": False})
    DBOS.launch()
    yield run


@asynccontextmanager
async def on_prefect() -> AsyncIterator[Any]:
    from prefect import flow, task

    from headrace.durable.prefect import PrefectDurability

    global empty_step
    make_agents(PrefectDurability)
    empty_step = task(nothing, persist_result=True, cache_key_fn=lambda *_: uuid4().hex)
    yield flow(work)


async def per_step(run: Any, agent: str, rounds: int) -> float:
    script, samples = Script("rounds", rounds), []
    for _ in range(1 + REPEATS):
        tools.calls.clear()
        start = time.perf_counter()
        output = await run(agent, str(script), rounds)
        samples.append((time.perf_counter() - start) / (2 * rounds + 1))
        if agent in agents:
            check("output", (output, tools.calls), (script.answer(DIALECT), script.calls(DIALECT)))
    return statistics.median(samples[1:])


async def worker_main(engine: str, rounds: int, deltas: int) -> None:
    async with globals()[f"on_{engine}"]() as run:
        steps = [await per_step(work, "plain", rounds)]
        steps += [await per_step(run, agent, rounds) for agent in ("empty", "durable", "stored")]
        await run(LIVE, str(Script("text", deltas, RATE)), 0)
        print(json.dumps({"steps": steps, "arrivals": arrivals}), flush=True)
        os._exit(0)


# The viewer.


async def view(store: Path) -> list[tuple[str, float]]:
    """Each piece of text, and when it came."""
    pieces: list[tuple[str, float]] = []
    async with headrace.Client(store=store) as client:
        while True:
            with suppress(SessionNotFound):
                async for batch in client.watch(LIVE):
                    now = time.time()
                    for event in batch:
                        if event.type is headrace.SessionEventType.ASSISTANT_MESSAGE_DELTA:
                            pieces.append((event.data.delta_content, now))
                        elif event.type is headrace.SessionEventType.SESSION_IDLE:
                            return pieces
            await asyncio.sleep(0.05)


async def measure(engine: str, url: str, rounds: int, deltas: int) -> list[float]:
    with tempfile.TemporaryDirectory() as name, engine_server(engine, folder := Path(name)) as env:
        env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "dummy"}
        command = [sys.executable, "-m", "benchmarks.durable", "--worker", engine]
        command += ["--rounds", str(rounds), "--deltas", str(deltas)]
        viewer = asyncio.create_task(view(folder / STORE))
        done = await asyncio.to_thread(subprocess.run, command, cwd=folder, env=env, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode()[-4000:])
        pieces, got = await viewer, json.loads(done.stdout.splitlines()[-1])
    sent = Script("text", deltas).reply(DIALECT).deltas
    check("viewer's text", "".join(text for text, _ in pieces), "".join(sent))
    seen_at = [when for text, when in pieces for _ in text]
    ends, arrivals = accumulate(map(len, sent)), got["arrivals"][: len(sent)]  # The last unit repeats them.
    lags = [seen_at[end - 1] - arrived for end, arrived in zip(ends, arrivals, strict=True)]
    return [*got["steps"], statistics.median(lags), statistics.quantiles(lags, n=20)[-1]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.durable", description=__doc__)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=f"by default, all: {', '.join(ENGINES)}")
    parser.add_argument("--rounds", type=int, default=20, help="of one request and one tool call")
    parser.add_argument("--deltas", type=int, default=250, help=f"in the live reply, at {RATE} a second")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if unknown := set(args.engines) - ENGINES.keys():
        parser.error(f"no engine is named {min(unknown)!r}")
    if args.worker:
        asyncio.run(worker_main(args.worker, args.rounds, args.deltas))
    steps = "step, no engine | the engine's empty step | durable step | with a store"
    print(f"| engine | {steps} | median lag (goal: 50 ms) | 95th percentile |\n{'|---' * 7}|")
    with model_server() as url:
        for engine in args.engines or ENGINES:
            figures = asyncio.run(measure(engine, url, args.rounds, args.deltas))
            print(f"| {engine} | {' | '.join(f'{number(1000 * each)} ms' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
