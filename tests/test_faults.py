"""Every face, in every dialect, under seeded faults. Set FAULT_CASES to run more of them."""

import asyncio
import json
import logging
import os
import random
from contextlib import aclosing, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from headrace import (
    Agent,
    AgentOptions,
    Client,
    ModelRetry,
    ProcessEventStream,
    RunCancelled,
    SessionError,
    ToolError,
    query,
)
from headrace.capabilities import AbstractCapability
from headrace.core import model_call
from headrace.exceptions import AgentRunError
from headrace.messages import ModelRequest, ModelResponse, UserPromptPart
from headrace.stores import MemoryStore
from tests import loopback
from tests.loopback import CUT, STALL, Loopback, Pause, status
from tests.models import samples
from tests.models.reading import DIALECTS, body_for
from tests.models.sdk_types import validate
from tests.models.test_requests import outline
from tests.session.grammar import assert_legal
from tests.support import assert_valid_history, open_sockets, until

CASES = int(os.environ.get("FAULT_CASES", 60))
SILENCE = 0.03


class Fault(Exception):
    pass


def reply(dialect, words, calls):
    if dialect == "openai-chat":
        requested = [(name, arguments, id) for id, name, arguments in calls]
        return loopback.deltas(*words) + (loopback.calls(*requested) if calls else loopback.finish())
    if dialect == "google":
        content = [{"text": word} for word in words] + [
            {"functionCall": {"name": n, "args": a}} for _, n, a in calls
        ]
        return [step for part in content for step in samples.parts(part)] + samples.parts(finishReason="STOP")
    if dialect == "anthropic":
        steps = samples.block(
            0, {"type": "text", "text": ""}, *({"type": "text_delta", "text": w} for w in words)
        )
        for index, (id, name, arguments) in enumerate(calls, 1):
            steps += samples.block(index, {"type": "tool_use", "id": id, "name": name, "input": arguments})
        return steps + samples.stop()
    steps = samples.item(0, {"type": "message"}, *(("output_text", word) for word in words))
    for index, (id, name, arguments) in enumerate(calls, 1):
        steps += samples.item(index, samples.function(id, name, json.dumps(arguments)))
    return steps + samples.ending()


def assert_acceptable(history):
    """With one more prompt, every provider would take it."""
    for dialect in DIALECTS:
        validate(dialect, body := body_for(dialect, [*history, ModelRequest([UserPromptPart("more")])]))
        waiting = []
        for kind, name in outline(body):
            if kind == "result":
                assert waiting.pop(0) == name
            elif kind == "call":
                waiting.append(name)
            else:
                assert kind == "assistant" or not waiting


class Case:
    """What will go wrong, drawn once, so that each face meets the same."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dialect = rng.choice(DIALECTS)
        self.stalls = False
        self.replies = []
        for turn in range(turns := rng.randint(1, 3)):
            words = [rng.choice(["é ", "潮", "tide ", '"\n']) for _ in range(rng.randint(1, 6))]
            fates = ["works"] * 6 + ["sleeps", "retries", "errs", "raises", "shell"]
            count = rng.randint(1, 3) if turn < turns - 1 else 0
            calls = [self._call(f"call_{turn}_{n}", rng.choice(fates)) for n in range(count)]
            body = b"".join(reply(self.dialect, words, calls))
            if rng.random() < 0.15:
                self.replies.append(status(rng.choice([400, 401, 429, 500, 529])))
            self.replies.append(self._in_pieces(body))
            self.answer = "".join(words)
        self.handlers = [
            rng.choice(["slow", "passes", "leaves", "raises", "lags"]) for _ in range(rng.randint(0, 2))
        ]
        self.fails_at = rng.randrange(40)
        self.leaves_after = rng.randrange(150) if rng.random() < 0.4 else None

    def _call(self, id, fate):
        return (id, "Bash", {"command": "sleep 0.01"}) if fate == "shell" else (id, "work", {"fate": fate})

    def _in_pieces(self, body):
        rng, ending = self.rng, []
        if rng.random() < 0.12:
            body, ending = body[: rng.randrange(1, len(body) // 2)], rng.choice([[], [CUT], [STALL]])
            self.stalls |= ending == [STALL]
        cuts = [0, *sorted(rng.sample(range(1, len(body) + 1), min(len(body), rng.randrange(8)))), len(body)]
        pieces = [body[start:end] for start, end in pairwise(cuts) if end > start]
        return [step for piece in pieces for step in (piece, Pause(0))] + ending

    def options(self, server, histories):
        async def work(fate: str):
            await asyncio.sleep(0.002 if fate == "sleeps" else 0)
            if error := {"retries": ModelRetry, "errs": ToolError, "raises": Fault}.get(fate):
                raise error(fate)

        return {
            "model": server.model(f"{self.dialect}:test"),
            "model_settings": {"timeout": SILENCE} if self.stalls else {},
            "tools": [work, "Bash"],
            "allowed_tools": ["Bash"],
            "capabilities": [
                Keeper(histories),
                *(ProcessEventStream(self._handler(kind)) for kind in self.handlers),
            ],
        }

    def _handler(self, kind):
        async def observer(ctx, events):
            seen = 0
            async for _ in events:
                if (seen := seen + 1) == self.fails_at and kind != "slow":
                    if kind == "raises":
                        raise Fault
                    return
                await asyncio.sleep(0)

        async def processor(ctx, events):
            async for event in events:
                if kind == "lags":
                    await asyncio.sleep(0)
                yield event

        return processor if kind in ("passes", "lags") else observer


class Keeper(AbstractCapability):
    def __init__(self, histories):
        self.histories = histories

    async def after_run(self, ctx):
        self.histories.append((ctx.messages, ctx.run.outcome))


async def by_agent(options):
    try:
        async with Agent(**options).run_stream_events("go") as events:
            seen = [event async for event in events]
    except (AgentRunError, Fault):
        return None
    assert [event.event_kind for event in seen].index("agent_run_result") == len(seen) - 1
    return seen[-1].result.output


async def by_query(options):
    async with aclosing(
        query(prompt="go", options=AgentOptions(**options, include_partial_messages=True))
    ) as stream:
        messages = [message async for message in stream]
    assert [message.type for message in messages].index("result") == len(messages) - 1
    steps = [m.event["type"] for m in messages if m.type == "stream_event"]
    assert steps.count("content_block_start") == steps.count("content_block_stop")
    return messages[-1].result


async def by_session(options):
    events = []
    try:
        async with Client(**options) as client:
            session = await client.create_session(streaming=True, on_event=events.append)
            with suppress(SessionError, RunCancelled):
                return (await session.send_and_wait("go")).data.content
    finally:
        if events and events[-1].type.phase == "shutdown":
            assert_legal(events)


def children():
    return {pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()}


async def play(case, face):
    """The answer, None for a failure, or ... if the caller left."""
    histories, store = [], MemoryStore()
    async with Loopback(*case.replies) as server:
        tasks, sockets, processes = asyncio.all_tasks(), open_sockets(), children()
        options = case.options(server, histories) | ({} if face is by_agent else {"store": store})
        playing = asyncio.create_task(face(options))
        if case.leaves_after is not None:
            for _ in range(case.leaves_after):
                await asyncio.sleep(0)
            playing.cancel()
        await asyncio.wait([playing])
        if [outcome for _, outcome in histories] != ["aborted"]:
            await options["model"].release()  # A run that ended by itself leaves its connection in the pool.
        await until(lambda: asyncio.all_tasks() == tasks and open_sockets() == sockets)
        assert children() <= processes
    for history, _ in histories:
        assert_valid_history(history)
        assert_acceptable(history)
    for info in await store.sessions():
        assert not await store.is_claimed(info.session_id)
        if info.cursor:
            assert_legal(await Client(store=store).stored_events(info.session_id))
    if not playing.cancelled() and playing.result() is not None:
        assert isinstance(last := histories[0][0][-1], ModelResponse)
        assert playing.result() == last.text == case.answer
    return ... if playing.cancelled() else playing.result()


@pytest.mark.parametrize("seed", range(CASES))
async def test_the_faces_agree_and_leave_nothing_behind(seed, monkeypatch, caplog):
    monkeypatch.setattr(model_call, "FIRST_BACKOFF", 0.001)
    case = Case(seed)
    answers = [await play(case, face) for face in (by_agent, by_query, by_session)]
    assert len(set(answers) - {...}) <= 1 or case.stalls  # On a busy machine, any reply can seem to stall.
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR] == []
