"""One suite for the three real engines. A worker process runs the agents of scenarios.py."""

import asyncio
import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest

from benchmarks.durable import ENGINES, engine_server, main
from benchmarks.harness import ROOT
from headrace import Client, Redact, UserError
from headrace.capabilities import AuditLog
from headrace.durable import session_id_of
from headrace.exceptions import SessionNotFound
from tests.durable import released
from tests.durable.viewing import audited, data, shown
from tests.loopback import CUT, STALL, Loopback, calls, deltas, status, text
from tests.server.support import Caller, client, serve_process
from tests.session.grammar import assert_legal

pytestmark = [pytest.mark.external, pytest.mark.timeout(240)]
numbers = itertools.count(1)


class Engine:
    def __init__(self, name, folder, env, model):
        self.name, self.folder, self.model = name, folder, model
        self.env = env | model.env | {"DURABLE_TEST_FOLDER": str(folder)}
        (folder / "notes.jsonl").touch()
        self.launch()

    def launch(self):
        command = [sys.executable, "-m", "tests.durable.worker", self.name]
        with open(self.folder / "worker.log", "a") as log:
            self.worker = subprocess.Popen(
                command, env=self.env, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def kill(self):
        with self.worker:
            self.worker.kill()

    def notes(self, run, what):
        lines = (self.folder / "notes.jsonl").read_text().split("\n")[:-1]
        return [value for owner, kind, value in map(json.loads, lines) if (owner, kind) == (run, what)]

    async def until(self, condition):
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while not (value := condition()):
                    await asyncio.sleep(0.02)
                return value
        pytest.fail(
            f"It never happened. The worker said:\n{(self.folder / 'worker.log').read_text()[-6000:]}"
        )

    async def tell(self, *command):
        self.worker.stdin.write(json.dumps([number := next(numbers), *command]).encode() + b"\n")
        self.worker.stdin.flush()
        [reply] = await self.until(lambda: self.notes(number, "reply"))
        assert "error" not in reply
        return reply["value"]


class Run:
    """A workflow, and a viewer that follows it from this process."""

    def __init__(self, engine):
        self.engine = engine
        self.name = f"run-{next(numbers)}"
        self.events = []
        self.viewer = None

    async def start(self, *replies, agent="main"):
        self.engine.model.replies[:], self.engine.model.requests[:] = replies, []
        self.id = await self.engine.tell("start", agent, self.name)
        self.viewer = asyncio.create_task(self._view())

    async def _view(self):
        async with Client(store=self.engine.folder / "sessions.db") as client:
            while True:
                with suppress(SessionNotFound):
                    async for batch in client.watch(self.id):
                        self.events += batch
                await asyncio.sleep(0.02)

    def notes(self, what):
        return self.engine.notes(self.name, what)

    async def sees(self, name, count=1):
        return await self.engine.until(lambda: len(found := data(self.events, name)) >= count and found)

    async def outcome(self):
        await self.sees("session.idle")
        return (await self.engine.until(lambda: self.notes("outcome")))[-1]

    async def crash(self):
        self.engine.kill()
        await self.recover()

    async def recover(self):
        self.engine.launch()
        await self.engine.tell("recover", self.id)

    def lives(self):
        """What the handler in the workflow saw, for each process that ran it."""
        return [[e for _, e in life] for _, life in itertools.groupby(self.notes("buffered"), lambda n: n[0])]

    def live(self):
        return [event for _, _, event in self.notes("live")]

    def rows(self):
        with closing(sqlite3.connect(self.engine.folder / "rows.db")) as db:
            return [
                row
                for (row,) in db.execute("SELECT text FROM rows WHERE run = ? ORDER BY rowid", (self.name,))
            ]

    def audited(self):
        """The kinds of the latest run's lines in the audit log."""
        paths = sorted(self.engine.folder.glob("audit.jsonl*"))
        last = audited(paths[0])[-1]["run_id"]
        return Counter(line["event_kind"] for line in audited(*paths, run_id=last))

    @property
    def requests(self):
        return self.engine.model.requests


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tmp_path_factory):
    pytest.importorskip(ENGINES[request.param], reason=f"It needs the {request.param} extra")
    if request.param == "temporal" and not shutil.which("temporal"):
        pytest.skip("It needs the `temporal` program on PATH")
    folder = tmp_path_factory.mktemp(request.param)
    with engine_server(request.param, folder) as env, Loopback() as model:
        engine = Engine(request.param, folder, env, model)
        yield engine
        engine.kill()


@pytest.fixture(scope="module")
def server_url(engine):
    """A server that runs no workflow, and reaches the engine through its agent's durability."""
    arguments = "--agent", f"tests.durable.on_{engine.name}:SERVED", "--store", engine.folder / "sessions.db"
    with serve_process(engine, *arguments) as process:
        yield process.url


@pytest.fixture
async def server(server_url):
    async with client() as http:
        yield Caller(http, server_url)


@pytest.fixture
async def run(engine):
    yield (run := Run(engine))
    if run.viewer:
        run.viewer.cancel()
        await asyncio.gather(run.viewer, return_exceptions=True)


LOOK = deltas("Let me ", "look.") + calls(("look_up", {"topic": "bees"}))
LOOKING = ["part_start Let me ", "final_result", "part_delta look.", "part_end Let me look."]
LOOKING += ["part_start", "part_delta", "part_end", "function_tool_call", "looked bees call_0"]
LOOKING += ["function_tool_result about bees"]
ANSWER = text("Bees ", "make ", "honey.")
ANSWERING = ["part_start Bees ", "final_result", "part_delta make ", "part_delta honey."]
ANSWERING += ["part_end Bees make honey."]
ANSWERED = {"output": "Bees make honey.", "requests": 2}
AUDITED = "run_start", "model_call_end", "function_tool_call", "function_tool_result", "run_end"


async def test_a_crash_in_mid_stream(run, engine):
    await run.start(LOOK, [*deltas("Wasps ", "sting"), STALL], ANSWER)
    await engine.until(lambda: "Wasps sting" in shown(run.events) and "part_delta sting" in run.rows())
    await run.crash()

    assert await run.outcome() == ANSWERED
    assert len(run.requests) == 3
    assert run.requests[2].json == run.requests[1].json
    assert run.notes("tool") == ["bees"]
    assert run.lives() == [LOOKING, LOOKING + ANSWERING]
    lost = ["part_start Wasps ", "final_result", "part_delta sting"]
    assert run.live() == LOOKING + lost + LOOKING[-1:] + ANSWERING
    assert run.rows() == LOOKING + ANSWERING
    assert shown(run.events) == ["Let me look.", "Bees make honey."]
    assert len(data(run.events, "assistant.message_retracted")) == 1
    assert [turn.turn_id for turn in data(run.events, "assistant.turn_start")] == ["1", "2"]
    if engine.name == "temporal":
        await engine.tell("replay", run.id)
        assert run.lives()[-1] == 2 * (LOOKING + ANSWERING)
        assert (len(run.requests), run.notes("tool")) == (3, ["bees"])
    await engine.until(lambda: run.audited()["run_end"])
    assert [run.audited()[kind] for kind in AUDITED] == [1, 2, 1, 1, 1]


async def test_a_crash_in_mid_tool(run, engine):
    await run.start(calls(("slow", {}), ("look_up", {"topic": "bees"})), ANSWER)
    await run.sees("tool.execution_progress")
    await engine.until(lambda: "looked bees call_1" in run.rows())
    await asyncio.sleep(1.5)  # For the engine to record the quick call.
    await run.crash()
    await run.sees("tool.execution_progress", 2)
    (engine.folder / f"{run.name}.go").touch()

    assert await run.outcome() == ANSWERED
    assert len(run.requests) == 2
    assert sorted(run.notes("tool")) == ["bees", "slow", "slow"]
    assert [m["content"] for m in run.requests[1].json["messages"][-2:]] == ["at last", "about bees"]
    first, second = run.lives()
    assert second[: len(first)] == first
    assert second[-7:] == ["function_tool_result at last", "function_tool_result about bees", *ANSWERING]
    assert sorted(run.rows()) == sorted(second)
    assert run.live().count("looked bees call_1") == 1
    assert shown(run.events) == ["Bees make honey."]
    assert [each.tool_call_id for each in data(run.events, "assistant.message_retracted")] == ["call_0"]
    for name in ("tool.execution_start", "tool.execution_complete"):
        assert [each.tool_call_id for each in data(run.events, name)] == ["call_0", "call_1"]


async def test_approvals_wait_across_a_restart(run, engine):
    await run.start(
        calls(("pay", {"amount": 5}), ("pay", {"amount": 7}), ("look_up", {"topic": "x"})), ANSWER
    )
    [first] = await run.sees("permission.requested")
    await engine.tell("answer", run.id, first.request_id, False)
    _, second = await run.sees("permission.requested", 2)
    assert second.permission_request.arguments == {"amount": 7}
    await asyncio.sleep(1.5)
    (engine.folder / "audit.jsonl").rename(engine.folder / f"audit.jsonl.{run.name}")
    await run.crash()
    await engine.tell("answer", run.id, second.request_id, True)

    assert await run.outcome() == ANSWERED
    assert run.notes("tool") == ["x", "pay 7"]
    assert len(data(run.events, "permission.requested")) == run.live().count("permission_requested") == 2
    outcomes = [(each.request_id, each.result.kind) for each in data(run.events, "permission.completed")]
    assert outcomes == [(first.request_id, "denied-interactively-by-user"), (second.request_id, "approved")]
    await engine.until(lambda: run.audited()["run_end"])
    assert [run.audited()[kind] for kind in (*AUDITED, "permission_completed")] == [1, 2, 3, 3, 1, 2]


async def test_a_server_answers_with_and_without_a_worker(run, engine, server):
    ask = calls(("AskUser", {"question": "How much?"}))
    await run.start(ask, calls(("pay", {"amount": 5}), ("pay", {"amount": 7})), ANSWER, agent="asking")
    path = f"/sessions/{run.id}"
    [question] = await run.sees("user_input.requested")
    await server.post(f"{path}/answers/{question.request_id}", {"result": "Twelve."})
    [first] = await run.sees("permission.requested")
    await engine.tell("answer", run.id, first.request_id, False)
    late, _ = await server.call("POST", f"{path}/permissions/{first.request_id}", {"behavior": "allow"})
    assert late == 409 or engine.name == "dbos"  # It cannot say whether a message waits.
    _, second = await run.sees("permission.requested", 2)
    await asyncio.sleep(0.5)
    engine.kill()
    [listed] = (await server.call("GET", "/questions"))[1]["questions"]
    assert listed["request_id"] == second.request_id
    for behavior, expected in ("allow", 200), ("deny", 409):
        reply = await server.call("POST", f"{path}/permissions/{second.request_id}", {"behavior": behavior})
        assert reply[0] == expected
    await run.recover()

    assert await run.outcome() == {"output": "Bees make honey.", "requests": 3}
    assert run.requests[1].json["messages"][-1]["content"] == "Twelve."
    assert run.notes("tool") == ["pay 7"]
    assert_legal(run.events)


@pytest.mark.parametrize("during", ["stream", "tool", "approval"])
async def test_a_server_stops_the_run_and_not_its_workflow(run, engine, server, during):
    reply, sign = {
        "stream": ([*deltas("Hm"), STALL], "assistant.message_delta"),
        "tool": (calls(("slow", {})), "tool.execution_progress"),
        "approval": (calls(("pay", {"amount": 5}), ("pay", {"amount": 7})), "permission.requested"),
    }[during]
    await run.start(reply)
    await run.sees(sign)
    await server.post(f"/sessions/{run.id}/abort")
    assert (await run.outcome())["error"] == "RunCancelled"
    assert [idle.outcome for idle in data(run.events, "assistant.idle")] == ["aborted"]
    assert (len(run.requests), run.notes("tool")) == (1, ["slow"] * len(run.notes("tool cancelled")))
    assert_legal(run.events)
    if engine.name == "temporal":
        await engine.tell("replay", run.id)


async def test_a_server_closes_the_session_of_a_terminated_workflow(run, engine, server):
    await run.start(calls(("pay", {"amount": 5})))
    await run.sees("permission.requested")
    await engine.tell("terminate", run.id)
    await server.post(f"/sessions/{run.id}/abort")
    await run.sees("session.idle")
    assert_legal(run.events)


async def test_can_use_tool_decides_inside_a_unit(run, engine):
    await run.start(calls(("pay", {"amount": 8})), ANSWER, agent="callback")
    assert await run.outcome() == ANSWERED
    assert run.notes("tool") == ["pay 4"]
    assert engine.notes(run.id, "asked") == [data(run.events, "permission.requested")[0].request_id]


async def test_an_approval_times_out(run):
    await run.start(calls(("pay", {"amount": 8})), ANSWER, agent="impatient")
    assert await run.outcome() == ANSWERED
    assert run.notes("tool") == []
    assert "Nobody answered" in run.requests[1].json["messages"][-1]["content"]


async def test_the_session_is_redacted_and_can_be_resumed(run, engine, tmp_path):
    await run.start(LOOK, text("It is hun", "ter2, ", "they say."))
    assert (await run.outcome())["output"] == "It is hunter2, they say."
    assert shown(run.events) == ["Let me look.", "It is [REDACTED], they say."]
    assert "hun" not in repr([run.events, run.live()])
    assert run.requests[0].headers["x-tenant-key"].startswith("header-key")
    recorded = await engine.tell("recorded", run.id)
    assert "they say." in recorded
    assert "header-key" not in recorded and "dummy-key" not in recorded

    store = engine.folder / "sessions.db"
    command = [sys.executable, "-m", "headrace", "sessions", "show", run.id, "--store", store]
    listing = subprocess.run(command, env=engine.env, capture_output=True, text=True, check=True).stdout
    assert "It is [REDACTED], they say." in listing
    engine.model.replies.append(text("More."))
    async with Client(store=store, model=engine.model.model(), tools=[]) as client:
        with pytest.raises(UserError, match="had redaction"):
            await client.resume_session(run.id)
        safeguards = [Redact(secrets=["hunter2"]), AuditLog(tmp_path / "audit.jsonl")]
        session = await client.resume_session(run.id, capabilities=safeguards)
        await session.send_and_wait("And?")
    contents = [message["content"] for message in run.requests[-1].json["messages"]]
    assert contents == ["Go.", "Let me look.", "about bees", "It is hunter2, they say.", "And?"]


async def test_a_broken_stream_is_retried_and_retracted(run):
    await run.start([*deltas("Wasps"), CUT], status(503), ANSWER)
    assert await run.outcome() == {"output": "Bees make honey.", "requests": 1}
    assert shown(run.events) == ["Bees make honey."]
    assert run.lives() == [ANSWERING]
    assert sorted({attempt for _, attempt, _ in run.notes("live")}) == [1, 3]


async def test_retries_do_not_multiply_and_then_the_fallback_answers(run):
    await run.start(*[status(503)] * 3, ANSWER, agent="fallback")
    assert (await run.outcome())["output"] == "Bees make honey."
    assert [request.json["model"] for request in run.requests] == ["test", "test", "test", "spare"]


async def test_a_permanent_error_is_not_retried(run):
    await run.start(status(401, "Wrong key dummy-key"))
    outcome = await run.outcome()
    assert (outcome["error"], len(run.requests)) == ("AuthenticationError", 1)
    assert "dummy-key" not in outcome["message"]
    assert [error.status_code for error in data(run.events, "session.error")] == [401]


async def test_a_tool_that_raises_fails_the_run_at_once(run):
    await run.start(calls(("broken", {})))
    assert await run.outcome() == {"error": "UnitFailed", "message": "KeyError: 'no such order'"}
    assert run.notes("tool") == ["broken"]
    assert [idle.outcome for idle in data(run.events, "assistant.idle")] == ["failed"]


async def test_a_unit_times_out(run):
    await run.start(*[[*deltas("Hm"), STALL]] * 2, agent="impatient")
    outcome = await run.outcome()
    assert (outcome["error"], len(run.requests)) == ("ModelConnectionError", 2)
    assert shown(run.events) == ["Hm"]


@pytest.mark.parametrize("during", ["stream", "tool"])
async def test_cancelling_the_workflow_stops_its_unit(run, engine, during):
    await run.start([*deltas("Hm"), STALL] if during == "stream" else deltas("Hm") + calls(("slow", {})))
    await run.sees("assistant.message_delta" if during == "stream" else "tool.execution_progress")
    await engine.tell("cancel", run.id)
    await run.sees("session.idle")
    assert [idle.outcome for idle in data(run.events, "assistant.idle")] == ["aborted"]
    assert [message.content for message in data(run.events, "assistant.message")] == ["Hm"]
    assert len(run.notes("tool cancelled")) == (during == "tool")
    assert len(run.requests) == 1
    while engine.name == "temporal" and (state := await engine.tell("status", run.id)) != "CANCELED":
        assert state == "RUNNING"


async def test_a_sub_agent_runs_inside_its_call(run):
    await run.start(calls(("helper", {"prompt": "Bees?"})), LOOK, text("Honey."), ANSWER)
    assert await run.outcome() == {"output": "Bees make honey.", "requests": 4}
    [looked] = [event for event in run.lives()[0] if event.startswith("subagent looked bees")]
    assert not looked.endswith(" call_0")  # Its parent's call has that id.
    assert [each.agent_name for each in data(run.events, "subagent.completed")] == ["helper"]
    assert shown(run.events) == ["Bees make honey."]


async def test_every_way_to_run_with_hooks_and_built_in_tools(run, engine):
    (file := engine.folder / "note.txt").write_text("old\n")
    read = calls(("Read", {"file_path": "note.txt"}))
    edit = calls(("Edit", {"file_path": "note.txt", "old_string": "old", "new_string": "new"}))
    verdict = calls(("final_result", {"good": True}))
    await run.start(read, edit, text("Done."), ANSWER, verdict, read, agent="editor")
    assert await run.outcome() == {"outputs": ["Done.", "Bees make honey.", True, 4]}
    assert file.read_text() == "new\n"
    assert [request.json["model"] for request in run.requests] == [*["test"] * 4, "judge", "test"]
    assert_legal(run.events)
    async with Client(store=engine.folder / "sessions.db") as client:
        later = [await client.stored_events(session_id_of(run.id, number)) for number in (2, 3, 4)]
    assert [data(events, "assistant.idle")[0].outcome for events in later] == [
        "finished",
        "finished",
        "aborted",
    ]
    if engine.name == "temporal":
        await engine.tell("replay", run.id)
        assert run.notes("outcome") == run.notes("outcome")[:1] * 2


async def test_what_a_project_offered_is_replayed_after_it_has_changed(run, engine):
    project = engine.folder / "project"
    (project / ".agents/skills/tea").mkdir(parents=True)
    (project / ".agents/skills/tea/SKILL.md").write_text("# Making tea\n\nWarm the pot.")
    (project / "AGENTS.md").write_text("Be terse.")
    (project / "on-sale").touch()
    first = ("Skill", {"skill": "tea"}), ("mcp__shop__sale", {}), ("Bash", {"command": "echo hi"})
    second = ("mcp__shop__sale", {}), ("mcp__shop__pid", {}), ("Grep", {"pattern": "Be"})
    await run.start(calls(*first), [STALL], calls(*second), ANSWER, agent="coder")
    await engine.until(lambda: len(run.requests) == 2)
    (project / "AGENTS.md").write_text("Be wordy.")
    (project / "on-sale").unlink()
    await run.crash()

    assert await engine.until(lambda: run.notes("outcome")) == [{"output": "Bees make honey.", "requests": 3}]
    before, again, last = (request.json for request in run.requests[1:])
    assert again == before
    assert all(each in last["messages"][0]["content"] for each in ("Be terse.", "tea: Making tea"))
    skill, sale, echo, gone, pid, grep = (m["content"] for m in last["messages"] if m["role"] == "tool")
    assert (skill.endswith("Warm the pot."), sale, echo.strip()) == (True, "Half price.", "hi")
    assert "no longer on offer" in gone and "AGENTS.md" in grep
    assert ["mcp__shop__sale" in str(each["tools"]) for each in (again, last)] == [True, False]
    assert [run.audited()[kind] for kind in AUDITED] == [1, 3, 6, 6, 1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    if engine.name == "temporal":
        await engine.tell("replay", run.id)


async def test_verdicts_are_replayed_after_the_disk_has_changed(run, engine):
    def link(**targets):
        for name, target in targets.items():
            (engine.folder / target).write_text(f"It is {target}.")
            (engine.folder / name).unlink(missing_ok=True)
            (engine.folder / name).symlink_to(target)

    link(a="public", b="private", c=".env", d=".env", e="public")
    reads = [("Read", {"file_path": name}) for name in "abcde"]
    # It runs alone, so the calls before it are judged with the request, and the rest in units of their own.
    write = "Write", {"file_path": "written", "content": ""}
    others = ("deliver", {}), reads[2], ("pay", {"amount": 5}), ("Bash", {"command": "echo hi"})
    await run.start(calls(*reads[:2], write, *others, *reads[3:]), ANSWER, agent="guarded")

    async def answer(count, decision):
        """The first request is that for `b`, which a rule settles."""
        asked = (await run.sees("permission.requested", count + 1))[count]
        await engine.tell("answer", run.id, asked.request_id, decision)

    await answer(1, True)
    await answer(2, False)
    await run.sees("permission.requested", 4)
    await asyncio.sleep(1.5)  # For the engine to record the calls that have run.
    engine.kill()
    link(a="private", b="public", c="public", d="private", e=".env")
    await run.recover()
    await answer(3, True)
    await answer(4, True)
    [question] = await run.sees("external_tool.requested")
    await engine.tell("answer", run.id, question.request_id, False)

    assert await run.outcome() == ANSWERED
    results = [m["content"] for m in run.requests[1].json["messages"] if m["role"] == "tool"]
    a, b, _, _, c, pay, echo, d, e = results
    assert "It is public." in a and "It is .env." in c and "denied" in pay
    assert (e, echo.strip()) == (a, "hi")
    assert b == d == "Error: A rule forbids this path."
    assert len(data(run.events, "permission.requested")) == 5
    assert_legal(run.events)
    if engine.name == "temporal":
        await engine.tell("replay", run.id)


async def test_a_conversation_past_the_payload_limit(run, engine):
    sizes = [6_000_000, *range(100_000, 100_020, 2)]
    await run.start(*(calls(("noise", {"size": size})) for size in sizes), ANSWER, agent="unwatched")
    [outcome] = await engine.until(lambda: run.notes("outcome"))
    assert outcome["output"] == "Bees make honey."
    sent = [
        len(message["content"]) for message in run.requests[-1].json["messages"] if message["role"] == "tool"
    ]
    assert sent == sizes
    if engine.name == "temporal":
        assert await engine.tell("replay", run.id) < sum(sizes)


async def test_workflows_that_the_release_of_format_1_began_go_on(engine, tmp_path):
    workflows = json.loads((released.FOLDER / f"{engine.name}.json").read_text())
    if engine.name == "temporal":  # A server takes no history from elsewhere.
        for each in workflows.values():
            await engine.tell("replay_record", each["id"], each["record"])
        return
    with closing(sqlite3.connect(tmp_path / "sessions.db")) as db:
        db.executescript((released.FOLDER / f"{engine.name}.sql").read_text())
    with Loopback(default=released.reply) as model, ExitStack() as exits:
        exits.callback((upgraded := Engine(engine.name, tmp_path, engine.env, model)).kill)
        for each in workflows.values():
            await upgraded.tell("restore", each["id"], each["record"])
        async with Client(store=tmp_path / "sessions.db") as client, asyncio.timeout(60):
            while not await client.list_questions():
                await asyncio.sleep(0.05)
        await released.assert_they_finish(upgraded, {name: each["id"] for name, each in workflows.items()})


def test_the_example(engine, tmp_path):
    engine.model.replies[:] = [calls(("order_status", {"order": "A17"})), text("It has ", "shipped.")]
    command = [sys.executable, ROOT / "examples" / "durable" / f"on_{engine.name}.py"]
    done = subprocess.run(command, env=engine.env, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "It has shipped."
    assert engine.model.requests[-1].json["messages"][-1]["content"] == "Order A17 left the warehouse today."


def test_the_benchmark(capsys):
    pytest.importorskip("dbos", reason="It needs the dbos extra")
    main(["dbos", "--rounds", "2", "--deltas", "10"])
    assert capsys.readouterr().out.splitlines()[-1].count(" ms |") == 6


# Last, so that they find the last engine still running.
@pytest.mark.parametrize("engine", ["prefect"], indirect=True)
async def test_the_example_recovers_its_flow_run_after_a_kill(engine, tmp_path):
    model = engine.model
    model.replies[:] = [calls(("order_status", {"order": "A17"})), [STALL], text("It has shipped.")]
    model.requests.clear()
    command = [sys.executable, "-u", ROOT / "examples" / "durable" / "on_prefect.py"]
    options = {"env": engine.env, "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as first:
        id = first.stdout.readline().split()[-3]
        await engine.until(lambda: len(model.requests) == 2)
        first.kill()
    assert subprocess.run([*command, id], **options).stdout.splitlines()[-1] == "It has shipped."
    assert len(model.requests) == 3


@pytest.mark.parametrize("engine", ["prefect"], indirect=True)
async def test_a_retried_flow_gets_the_answers_to_its_own_prompts(engine):
    engine.model.replies[:] = map(text, "ABCD")
    assert await engine.tell("retried", ["a", "b", "a"], ["d", "b", "a", "a"]) == ["D", "B", "A", "C"]
