import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import Client, ProcessEventStream
from headrace.messages import ToolOutputEvent
from headrace.tools import output, process
from tests.support import until
from tests.tools.running import agent_for, group_is_gone, run, scripted, use

pytestmark = pytest.mark.usefixtures("no_leaks")

STUBBORN = "trap '' TERM; sleep 100 & sleep 100 & echo $$ > pid.tmp; mv pid.tmp pid; wait"


def watching(pieces, then=lambda: None):
    async def watch(ctx, events):
        async for event in events:
            if isinstance(event, ToolOutputEvent):
                pieces.append(event.output)
                then()

    return {"capabilities": [ProcessEventStream(watch)], "allowed_tools": ["Bash"]}


@pytest.mark.parametrize(
    ("command", "outcome", "content"),
    [
        ("echo out; echo é >&2", "success", "out\né"),
        ("echo no; exit 3", "failed", "no\n[Exit code 3.]"),
        ("kill -9 $$", "failed", "[Killed by signal 9.]"),
        ("cat; test -t 1 || test -t 0 || true", "success", "[Finished with no output.]"),
        (r"printf '\xc3'; sleep 0.02; printf '\xa9\xff'", "success", "é\ufffd"),
        ("a\0", "failed", "A command cannot hold a NUL character."),
    ],
)
async def test_a_result_has_the_output_and_the_status(tmp_path, command, outcome, content):
    result = await use(tmp_path, "Bash", command=command)
    assert (result.outcome, result.content) == (outcome, content)


async def test_output_is_live(tmp_path):
    pieces = []
    command = "echo first; until [ -e seen ]; do sleep 0.01; done; echo second"
    await run(tmp_path, ("Bash", {"command": command}), **watching(pieces, (tmp_path / "seen").touch))
    assert pieces == ["first\n", "second\n"]


async def test_much_output_is_bounded_and_keeps_both_ends(tmp_path):
    pieces = []
    (result,) = await run(tmp_path, ("Bash", {"command": "seq 300000"}), **watching(pieces))
    assert result.content.startswith("1\n2\n")
    assert result.content.endswith("\n300000")
    assert "left out" in result.content
    assert len(result.content) < 31_000
    assert len("".join(pieces)) < output.MAX_LIVE_CHARACTERS + 100


async def test_endless_output_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "MAX_OUTPUT", 1_000_000)
    assert "Stopped after 1,000,000 bytes" in (await use(tmp_path, "Bash", command="yes")).content


async def test_credentials_stay_out_of_the_environment(tmp_path, monkeypatch):
    names = """OPENAI_API_KEY other_api_key ANTHROPIC_AUTH_TOKEN SNOWFLAKE_TOKEN HEADRACE_TOKEN GITHUB_TOKEN
        AWS_SECRET_ACCESS_KEY AWS_BEARER_TOKEN_BEDROCK PGPASSWORD MYSQL_PWD DB_PASS GH_PAT STRIPE_KEY
        SECRET_KEY_BASE npm_config__authToken TF_VAR_db_password SLACK_WEBHOOK_URL SSHPASS TOKEN2"""
    hidden = dict.fromkeys(names.split(), "dummy-secret") | {
        "ODBC": "Server=db;Uid=app;Pwd=dummy-secret",
        "JDBC": "jdbc:postgresql://db/app?user=a&password=dummy-secret",
        "SETTINGS": '{"client_secret": "dummy-secret"}',
        "GIT_CONFIG_VALUE_0": "Authorization: Basic dummy-secret",
        "GIT_CONFIG_COUNT": "1",
        "BILLING": "sk_test_" + "dummy" * 4,
        "ALERTS": "https://hooks.slack.com/services/dummy",
        "SESSION": "eyJdummy.eyJdummy.dummy",
    }
    stripped = {
        "DATABASE_URL": ("postgresql://app:p@/dummy-secret@db/app", "postgresql://db/app"),
        "REDIS_URL": ("redis://:dummy-secret@db:6379/0", "redis://db:6379/0"),
        "INDEXES": ("https://dummy-secret@a/x,https://u:dummy-secret@b", "https://a/x,https://b"),
    }
    kept = {
        "SSH_AUTH_SOCK": "/nowhere/agent",
        "GIT_AUTHOR_EMAIL": "a@example.com",
        "TOKENIZERS_PARALLELISM": "false",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path),
        "REMOTE": "ssh://git@host/repo",
        "REGISTRY": "https://host:8080/@scope",
    }
    for name, value in (hidden | kept | {name: url for name, (url, _) in stripped.items()}).items():
        monkeypatch.setenv(name, value)
    (result,) = await run(
        tmp_path, ("Bash", {"command": "env -0"}), allowed_tools=["Bash"], env={"MY_API_KEY": "given"}
    )
    found = dict(each.split("=", 1) for each in result.content.split("\0") if "=" in each)
    assert not hidden.keys() & found.keys()
    expected = kept | {name: url for name, (_, url) in stripped.items()} | {"MY_API_KEY": "given"}
    assert {name: found.get(name) for name in expected} == expected


async def test_a_timeout_ends_the_group_and_keeps_the_output(tmp_path):
    result = await use(tmp_path, "Bash", command="echo $$; sleep 100 & wait", timeout=300)
    pgid, status = result.content.split("\n")
    assert status == "[Timed out after 0.3 seconds.]"
    assert group_is_gone(pgid)


async def test_a_child_that_holds_the_pipe_does_not_hang_the_call(tmp_path):
    result = await use(tmp_path, "Bash", command="sleep 100 & echo $$")
    assert result.outcome == "success"
    assert "run_in_background" in result.content
    assert group_is_gone(result.content.split()[0])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists the groups of a session")
async def test_a_group_that_the_command_started_ends_too(tmp_path):
    result = await use(tmp_path, "Bash", command="timeout 100 sleep 100 & echo $!; wait", timeout=300)
    assert group_is_gone(result.content.split()[0])


async def test_an_abort_ends_the_group(tmp_path):
    agent = agent_for(tmp_path, ("Bash", {"command": STUBBORN}), allowed_tools=["Bash"])
    task = asyncio.create_task(agent.run("go"))
    await until((tmp_path / "pid").exists)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert group_is_gone((tmp_path / "pid").read_text())


async def test_a_background_task_can_be_read_and_stopped(tmp_path):
    results = await run(
        tmp_path,
        ("Bash", {"command": "echo a; exit 2", "run_in_background": True}),
        ("TaskOutput", {"task_id": "task_1"}),
        ("TaskOutput", {"task_id": "task_1"}),
        ("Bash", {"command": "exec sleep 100", "run_in_background": True}),
        ("TaskOutput", {"task_id": "task_2", "timeout": 1}),
        ("TaskStop", {"task_id": "task_2"}),
        ("TaskStop", {"task_id": "task_3"}),
        allowed_tools=["Bash"],
    )
    assert [result.content for result in results if result.tool_name != "Bash"] == [
        "a\n[Exit code 2.]",
        "[Exit code 2.]",
        "[Still running.]",
        "[Stopped.]",
        "There is no task 'task_3'. Tasks: task_1, task_2.",
    ]


async def test_a_background_task_outlives_the_prompt_and_ends_with_the_session(tmp_path):
    model = scripted(("Bash", {"command": STUBBORN, "run_in_background": True}))
    events = []
    async with Client(model=model, cwd=tmp_path, allowed_tools=["Bash"]) as client:
        session = await client.create_session()
        session.on(events.append)
        await session.send_and_wait("go")
        await until((tmp_path / "pid").exists)
        assert not group_is_gone((tmp_path / "pid").read_text())
    assert group_is_gone((tmp_path / "pid").read_text())
    changes = [event.data.tasks for event in events if event.type.value == "session.background_tasks_changed"]
    assert [task.status for tasks in changes for task in tasks] == ["running", "stopped"]


async def test_a_command_does_not_outlive_a_killed_process(tmp_path):
    program = """if True:
        from headrace import Agent
        from tests.support import Script, call
        model = Script(call("Bash", command="echo $$ > group; sleep 0.2; kill -9 $PPID; sleep 100"))
        Agent(model, tools=["Bash"], allowed_tools=["Bash"], cwd=sys.argv[1]).run_sync("go")
    """
    assert (
        subprocess.run(
            [sys.executable, "-c", f"import sys\n{program}", tmp_path], cwd=Path(__file__).parents[2]
        ).returncode
        == -9
    )
    await until(lambda: group_is_gone((tmp_path / "group").read_text()))
