"""The agents that every engine runs, in a worker process. Whatever happens is noted in a file."""

import asyncio
import json
import os
import random
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from headrace import (
    Agent,
    CustomEvent,
    HeadraceError,
    HookResult,
    Hooks,
    ProcessEventStream,
    Redact,
    RunContext,
    Tool,
)
from headrace.capabilities import AuditLog
from headrace.capabilities.permissions import PermissionResultAllow
from headrace.exceptions import CallDeferred

FOLDER = Path(os.environ["DURABLE_TEST_FOLDER"])
NOTES = os.open(FOLDER / "notes.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
PROJECT = FOLDER / "project"
PROJECT.mkdir(exist_ok=True)
AUDIT = AuditLog(FOLDER / "audit.jsonl")
MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
HEADER_KEY = "header-key-0123456789"


@dataclass
class Deps:
    run: str


@dataclass
class LookedEvent(CustomEvent):
    topic: str


def note(run, what, value=None):
    os.write(NOTES, json.dumps([run, what, value]).encode() + b"\n")


def spelled(event):
    delta, part = getattr(event, "delta", None), getattr(event, "part", None)
    if event.event_kind == "subagent":
        return f"subagent {spelled(event.event)}"
    if isinstance(event, LookedEvent):
        return f"looked {event.topic} {event.tool_call_id}"
    text = getattr(delta, "content_delta", None) or getattr(part, "content", None)
    return f"{event.event_kind} {text[:40]}" if isinstance(text, str) else event.event_kind


async def look_up(ctx: RunContext[Deps], topic: str) -> str:
    note(ctx.deps.run, "tool", topic)
    await ctx.emit(LookedEvent(topic))
    return f"about {topic}"


async def slow(ctx: RunContext[Deps]) -> str:
    note(ctx.deps.run, "tool", "slow")
    await ctx.report_progress("waiting")
    try:
        while not (FOLDER / f"{ctx.deps.run}.go").exists():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(ctx.deps.run, "tool cancelled")
        raise
    return "at last"


def pay(ctx: RunContext[Deps], amount: int) -> str:
    note(ctx.deps.run, "tool", f"pay {amount}")
    return f"paid {amount}"


async def broken(ctx: RunContext[Deps]) -> str:
    note(ctx.deps.run, "tool", "broken")
    raise KeyError("no such order")


async def deliver() -> str:
    raise CallDeferred


async def noise(size: int) -> str:
    """Text that does not compress."""
    return random.Random(size).randbytes(size // 2).hex()


def halve(tool_name, input, context):
    note(context.session_id, "asked", context.request_id)
    return PermissionResultAllow({"amount": input["amount"] // 2})


async def in_unit(ctx, events):
    """It keeps the deltas in the way that docs/durable.md gives."""
    with closing(sqlite3.connect(FOLDER / "rows.db", isolation_level=None, timeout=30)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE IF NOT EXISTS rows (key PRIMARY KEY, unit, attempt, run, text)")
        db.execute("DELETE FROM rows WHERE unit = ? AND attempt < ?", (events.unit, events.attempt))
        async for event in events:
            note(ctx.deps.run, "live", [events.key, events.attempt, spelled(event)])
            row = events.key, events.unit, events.attempt, ctx.deps.run, spelled(event)
            db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?)", row)


async def in_workflow(ctx, events):
    async for event in events:
        note(ctx.deps.run, "buffered", [os.getpid(), spelled(event)])


def agents(durability, **engine_options):
    def agent(name, options=None, tools=(), **more):
        chosen = {"store": FOLDER / "sessions.db", "event_stream_handler": in_unit, "retry_delay": 0.05}
        capability = durability(**chosen | engine_options | (options or {}))
        helper = Agent(name="helper", tools=[look_up])
        return Agent(
            name=name,
            deps_type=Deps,
            tools=[look_up, slow, broken, noise, Tool(pay, requires_approval=True), helper, *tools],
            capabilities=[ProcessEventStream(in_workflow), Redact(secrets=["hunter2"]), AUDIT, capability],
            **more,
        )

    every = [
        agent("main"),
        agent("fallback", fallback_model="openai-chat:spare"),
        agent("impatient", {"timeout": 1, "approval_timeout": 0.5, "max_attempts": 2}),
        agent("callback", can_use_tool=halve),
        agent("asking", tools=["AskUser"]),
        agent("unwatched", {"store": None, "event_stream_handler": None}),
        agent(
            "guarded",
            tools=["Read", "Write", "Bash", deliver],
            cwd=FOLDER,
            allowed_tools=["Write"],
            disallowed_tools=["Read(private*)"],
        ),
    ]
    hooks = Hooks(
        pre_tool_use=lambda input: None, session_start=lambda input: HookResult(context="Be brief.")
    )
    editor = Agent(
        name="editor",
        tools=["Read", "Edit"],
        cwd=FOLDER,
        permission_mode="acceptEdits",
        compaction=True,
        capabilities=[hooks, durability(store=FOLDER / "sessions.db", max_attempts=1, **engine_options)],
    )
    coder = Agent(
        name="coder",
        deps_type=Deps,
        builtin_tools=True,
        cwd=PROJECT,
        mcp_servers={"shop": MCP_SERVER},
        allowed_tools=["mcp__shop", "Bash(echo *)"],
        capabilities=[AUDIT, durability(**engine_options)],
    )
    return {each.name: each for each in [*every, editor, coder]}


class Verdict(BaseModel):
    good: bool


async def every_way(agent):
    """Several runs in one workflow, each driven in another way."""
    first = await agent.run("Edit it.")
    async with agent.run_stream("Say it.", message_history=first.all_messages()) as streamed:
        text = [each async for each in streamed.stream_text()][-1]
    async with agent.iter("Judge it.", output_type=Verdict, model="openai-chat:judge") as steps:
        nodes = [type(node).__name__ async for node in steps]
    async with agent.run_stream_events("Leave early.") as events:
        async for event in events:
            if event.event_kind == "function_tool_call":
                break
    return {"outputs": [first.output, text, steps.result.output.good, len(nodes)]}


async def converse(agent, run):
    if agent.name == "editor":
        note(run, "outcome", outcome := await every_way(agent))
        return outcome
    settings = {"extra_headers": {"x-tenant-key": HEADER_KEY}}
    try:
        result = await agent.run("Go.", deps=Deps(run), model_settings=settings)
    except HeadraceError as error:
        outcome = {"error": type(error).__name__, "message": str(error)}
    else:
        outcome = {"output": result.output, "requests": result.usage.requests}
    note(run, "outcome", outcome)
    return outcome
