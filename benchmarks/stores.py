"""What each store costs a `Client`: `python -m benchmarks.stores [STORE...]`. It starts its own servers."""

from __future__ import annotations

import asyncio
import selectors
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, TypeVar

from headrace import Client, SessionEventType
from headrace.messages import ToolReturnPart
from headrace.testing import DeltaToolCall, FunctionModel
from tests.postgres_server import PostgresServer
from tests.server.redis_server import RedisServer

from .measures import check
from .report import markdown, number
from .tools import CHAPTER

T = TypeVar("T")

STORES = "sqlite", "postgres", "redis"
# The prompts in the long session, and the sessions in the store.
SIZES = (100, 500), (1_000, 5_000)
SAMPLES = 7
PAGE = 50
WORDS = [f"word{number} " for number in range(40)]


async def read_chapter() -> str:
    return CHAPTER


async def reply(messages: list[Any], _: object) -> AsyncIterator[Any]:
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        check("tool result", last.content, CHAPTER)
    if last.content == "Read":
        yield {0: DeltaToolCall("read_chapter", "{}")}
    else:
        for word in WORDS:
            yield word


class Stopwatch(selectors.DefaultSelector):
    """As the event loop's selector, it sees how long each turn of the loop takes."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        self._turn_began = self._longest_turn = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._longest_turn = max(self._longest_turn, time.thread_time() - self._turn_began)
        ready = super().select(timeout)
        self._turn_began = time.thread_time()
        return ready

    async def time(self, name: str, work: Awaitable[T]) -> T:
        await asyncio.sleep(0)  # The work shares neither its first turn nor its last with the checks.
        self._longest_turn, wall, cpu = 0.0, time.perf_counter(), time.process_time()
        result = await work
        await asyncio.sleep(0)
        self.samples[name].append((time.perf_counter() - wall, time.process_time() - cpu, self._longest_turn))
        return result


@contextmanager
def empty_store(name: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        if name == "sqlite":
            yield f"{folder}/sessions.db"
        else:
            with PostgresServer() if name == "postgres" else RedisServer(folder) as server:
                yield server.url


async def fill(client: Client, prompts: int, sessions: int) -> list[str]:
    """The ids of the sessions, with the long one last."""
    async with await client.create_session() as short:
        await short.send_and_wait("Hello")
    ids = [short.session_id]
    while missing := min(sessions - 1 - len(ids), 50):
        ids += await asyncio.gather(*(client.fork_session(short.session_id) for _ in range(missing)))
    async with await client.create_session() as long:
        for _ in range(prompts):
            await long.send_and_wait("Read")
    return [*ids, long.session_id]


async def sample(client: Client, watch: Stopwatch, ids: list[str], prompts: int) -> None:
    """It changes only a copy of the long session, so every sample finds the same store."""
    copy = await watch.time("fork", client.fork_session(ids[-1]))
    async with await watch.time("resume", client.resume_session(copy)) as session:
        check("messages", len(session.all_messages()), 4 * prompts)
        await session.send_and_wait("Hello")  # The first prompt also starts listening for commands.
        for name, prompt in ("prompt", "Hello"), ("prompt with a tool round", "Read"):
            cursor = session.cursor
            answer = await watch.time(name, session.send_and_wait(prompt))
            check("answer", answer.data.content, "".join(WORDS))
        [last] = data_of(await client.stored_events(copy, cursor), SessionEventType.USER_MESSAGE)
        await watch.time("rewind", session.rewind(last.message_id))
        check("messages after the rewind", len(session.all_messages()), 4 * prompts + 4)

    events = await watch.time("replay", client.stored_events(copy))
    results = [data.result.content for data in data_of(events, SessionEventType.TOOL_EXECUTION_COMPLETE)]
    check("replayed results", results, [CHAPTER] * (prompts + 1))

    page = await watch.time("list a page", client.list_sessions(limit=PAGE))
    check("page", (len(page), page[0].session_id), (min(PAGE, len(ids) + 1), copy))
    await watch.time("delete", client.delete_session(copy))
    check("latest session after the deletion", await client.get_last_session_id(), ids[-1])


def data_of(events: list[Any], kind: SessionEventType) -> list[Any]:
    return [event.data for event in events if event.type is kind]


def measure(name: str, prompts: int, sessions: int) -> dict[str, list[float]]:
    """Each operation's median wall time, CPU time and longest turn, in seconds."""

    async def run(store: str) -> None:
        model = FunctionModel(stream_function=reply)
        async with Client(
            store=store, model=model, tools=[read_chapter], include_partial_messages=True
        ) as client:
            ids = await fill(client, prompts, sessions)
            for _ in range(SAMPLES):
                await sample(client, watch, ids, prompts)

    watch = Stopwatch()
    runner = asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(watch))
    with empty_store(name) as store, runner:
        runner.run(run(store))
    return {operation: [*map(median, zip(*got, strict=True))] for operation, got in watch.samples.items()}


def main(names: list[str]) -> None:
    if not set(names) <= set(STORES):
        sys.exit(f"The stores are {', '.join(STORES)}.")
    print("Milliseconds of wall time / our CPU / the event loop's longest turn.")
    for prompts, sessions in SIZES:
        figures = {name: measure(name, prompts, sessions) for name in names}
        lines = [["operation", *names]]
        for operation in figures[names[0]]:
            cells = [" / ".join(number(1000 * each) for each in got[operation]) for got in figures.values()]
            lines.append([operation, *cells])
        print(f"\n### {prompts:,} prompts, among {sessions:,} sessions\n\n{markdown(lines)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*STORES])
