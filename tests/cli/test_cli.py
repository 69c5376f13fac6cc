import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from headrace.cli import main, prompt
from headrace.cli.agent_source import load_options
from headrace.cli.chat import _same_command, chat
from headrace.cli.markdown import GrowingMarkdown
from headrace.sessions.ledger import STOPPED
from tests.cli.terminal import Terminal
from tests.loopback import STALL, Loopback, Pause, calls, deltas, status, text

HOSTILE = "a\x1b]0;title\x07b\x1b[2Jc\x9b1md\re"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("tide")


def headrace(*arguments, replies=(), input=None):
    with Loopback(*replies) as server:
        result = CliRunner().invoke(main, arguments, env=server.env, input=input, catch_exceptions=False)
    result.requests = [request.json for request in server.requests]
    return result


def test_a_pipe_gets_plain_text_and_tools_go_to_standard_error():
    result = headrace("run", "List", replies=[calls(("Glob", {"pattern": "*"})), text("**One** ", "file.")])
    assert (result.exit_code, result.stdout) == (0, "**One** file.\n")
    assert "Glob(*)" in result.stderr
    assert "notes.txt" in result.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize("allowed", [[], ["--allowed-tools", "Read,Bash(touch *)"]])
def test_a_command_runs_only_if_allowed(allowed):
    headrace("run", "go", *allowed, replies=[calls(("Bash", {"command": "touch made"})), text("ok")])
    assert os.path.exists("made") == bool(allowed)


def test_json_formats():
    replies = [calls(("Glob", {"pattern": "*"})), text("a", "b")]
    result = headrace(
        "run", "go", "--output-format", "stream-json", "--include-partial-messages", replies=replies
    )
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["type"] for line in lines] == [
        "system",
        "assistant",
        "user",
        *["stream_event"] * 4,
        "assistant",
        "result",
    ]
    assert lines[1]["message"]["content"][0]["type"] == "tool_use"
    only = headrace("run", "--output-format", "json", replies=[text("a")], input="\ufeffpiped é\r\n")
    assert json.loads(only.stdout)["result"] == "a"
    assert only.requests[0]["messages"][-1]["content"] == "piped é\n"


@pytest.mark.parametrize("form", ["text", "json", "stream-json"])
@pytest.mark.parametrize(
    ("arguments", "reply", "told"),
    [
        ([], status(401, "Bad key dummy-key"), "OPENAI_API_KEY"),
        ([], deltas("Half"), "ended"),
        (["--model", "nobody:x"], [], "nobody"),
        (["--resume", "gone"], [], "no session"),
    ],
)
def test_a_failure_is_one_message_and_a_non_zero_exit(form, arguments, reply, told):
    result = headrace("run", "go", "--output-format", form, *arguments, replies=[reply])
    assert (result.exit_code, result.stderr.count("Error:"), told in result.stderr) == (1, 1, True)
    assert "dummy-key" not in result.output


def test_the_token_limit_is_reported():
    assert "token limit" in headrace("run", "go", replies=[text("Half", reason="length")]).stderr


@pytest.mark.parametrize("arguments", [["run"], ["run", "--output-format", "stream-json"], ["events"]])
def test_escape_sequences_never_get_out(arguments):
    result = headrace(*arguments, HOSTILE, replies=[calls((HOSTILE, {HOSTILE: HOSTILE})), text(*HOSTILE)])
    session_id = headrace("sessions", "list").stdout.split()[0]
    others = [
        headrace("sessions", *rest).output
        for rest in (["list"], ["show", session_id], ["export", session_id])
    ]
    assert not set("\x1b\x07\x9b\r") & set("".join([result.output, *others]))


def test_events_are_numbered_counted_filtered_and_grouped():
    listing = headrace("events", "go", replies=[text("a", "b", "c")]).stdout
    assert "session.start" in listing.splitlines()[0]
    assert "x 3" in next(line for line in listing.splitlines() if "message_delta" in line)
    assert "Time to first token" in listing
    grouped = headrace("events", "go", "--filter", "assistant.turn", "--by-phase", replies=[text("a")]).stdout
    assert [line.split()[-1] for line in grouped.splitlines() if "Phase" in line] == ["turn", "completion"]
    assert "session." not in grouped


def test_chat_refuses_a_piped_line_that_is_not_utf_8():
    result = headrace("chat", replies=[text("1")], input=b"one\ncaf\xe9\n")
    assert (len(result.requests), result.exit_code, "not UTF-8" in result.stderr) == (1, 2, True)


def test_chat_continue_and_the_sessions_commands():
    assert headrace("chat", replies=[text("1"), text("2")], input="one\n\ntwo\n").stdout == "1\n2\n"
    assert len(headrace("run", "three", "--continue", replies=[text("3")]).requests[0]["messages"]) == 6
    (line,) = headrace("sessions", "list").stdout.splitlines()
    assert line.endswith("one")
    assert "three" in headrace("sessions", "show", line[:8]).stdout
    assert (
        json.loads(headrace("sessions", "export", line[:8]).stdout.splitlines()[0])["type"] == "session.start"
    )
    assert headrace("sessions", "delete", line[:8]).exit_code == 0
    assert headrace("sessions", "show", line[:8]).exit_code == 1


@pytest.mark.parametrize("command", [["run", "Review"], ["run", "Review", "-"], ["events", "Review"]])
def test_the_prompt_and_piped_input_both_go_to_the_model(command):
    result = headrace(*command, replies=[text("ok")], input="+ new\n")
    assert result.requests[0]["messages"][-1]["content"] == "Review\n\n+ new\n"


@pytest.fixture
def run_with_input(monkeypatch):
    def run(stdin, *arguments):
        monkeypatch.setattr(prompt, "SECONDS_TO_BEGIN", 0)
        with Loopback(text("ok")) as server, pytest.raises(SystemExit) as ending:
            monkeypatch.setattr(os, "environ", os.environ | server.env)
            monkeypatch.setattr(sys, "stdin", stdin)
            main(list(arguments))
        return server.requests[0].json["messages"][-1]["content"], ending.value.code

    return run


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_a_slow_command_in_a_pipeline_is_waited_for(dash, run_with_input):
    with subprocess.Popen(["sh", "-c", "sleep 0.3; printf late"], stdout=-1, text=True) as writer:
        assert run_with_input(writer.stdout, "run", "Review", *dash) == ("Review\n\nlate", 0)


@pytest.mark.parametrize("command", ["run", "events"])
@pytest.mark.parametrize("late", [b"", b"late"])
def test_a_pipe_that_the_caller_holds_cannot_hang_and_late_input_is_an_error(
    command, late, run_with_input, monkeypatch, capsys
):
    reading, writing = os.pipe()
    begins = prompt._begins_to_come
    monkeypatch.setattr(prompt, "_begins_to_come", lambda: (begins(), os.write(writing, late))[0])
    with open(reading) as stdin, open(writing, "w"):
        assert run_with_input(stdin, command, "Review") == ("Review", 1 if late else 0)
    assert ("the model never saw it" in capsys.readouterr().err) == bool(late)


@pytest.mark.parametrize(("piped", "told"), [(b"\xff", "not UTF-8"), (b"far too long", "at most")])
def test_piped_input_that_cannot_be_sent_is_refused(piped, told, monkeypatch):
    monkeypatch.setattr(prompt, "MAX_BYTES", 8)
    result = headrace("run", "Review", input=piped)
    assert (result.exit_code, told in result.stderr, result.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("spec", "has_bash"),
    [
        ("allowed_tools: [Edit]", True),
        ("mcp_servers: {}", True),
        ("builtin_tools: false", False),
        ("tools: []", False),
    ],
)
def test_a_spec_keeps_the_built_in_tools_unless_it_says_otherwise(spec, has_bash):
    Path("my.yaml").write_text(spec)
    (request,) = headrace("run", "go", "--agent", "my.yaml", replies=[text("ok")]).requests
    assert ("Bash" in [tool["function"]["name"] for tool in request.get("tools", [])]) == has_bash


def test_the_log_on_standard_error_is_redacted():
    Path("my.yaml").write_text("capabilities: [Redact: {secrets: [hunter2]}]\nskill_directories: [.]")
    Path("hunter2").mkdir()
    Path("hunter2/SKILL.md").write_text("---\nname: [\n")
    result = headrace("run", "go", "--agent", "my.yaml", replies=[text("ok")])
    assert "[REDACTED]/SKILL.md" in result.stderr


def test_a_served_spec_gains_no_tools_and_says_so(capsys):
    Path("my.yaml").write_text("allowed_tools: [Edit]")
    assert load_options("my.yaml", served=True).builtin_tools is False
    assert "builtin_tools: true" in capsys.readouterr().err


@pytest.mark.parametrize("home", ["installed", "."])
def test_the_project_cannot_stand_in_for_an_installed_module(home, tmp_path, monkeypatch):
    Path("installed").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "installed")
    name = f"agent_{len(home)}"
    for path in f"{name}.py", f"{name}:agent", f"{name}_library.py":
        Path(path).write_text("raise SystemExit('The project ran.')")
    Path("installed", f"{name}_library.py").write_text("from headrace import Agent")
    Path(home, f"{name}.py").write_text(f"from {name}_library import Agent\nagent = Agent(name='mine')")
    assert load_options(f"{name}:agent", served=False).name == "mine"
    assert (os.getcwd() in sys.path) == (home == ".")


def test_markdown_is_parted_into_whole_blocks_however_it_arrives():
    blocks = [
        "# Title\n\n",
        "```\na\n\nb\n```\n\n",
        "1. one\n\n   more\n2. two\n\n",
        "a | b\n-|-\n1 | 2\n\n",
        "End.\n",
    ]
    markdown, finished = GrowingMarkdown(), []
    for letter in "".join(blocks):
        markdown.add(letter)
        finished.append(markdown.take_finished())
    pieces = [*filter(None, finished), markdown.take_all()]
    ends = {len("".join(blocks[: n + 1])) for n in range(len(blocks))}
    assert "".join(pieces) == "".join(blocks)
    assert len(pieces) > 2
    assert {len("".join(pieces[: n + 1])) for n in range(len(pieces))} <= ends


def test_on_a_terminal_it_asks_renders_and_stops_cleanly():
    with Loopback(
        calls(("Bash", {"command": "touch made"})), [*deltas("**Bold** List<int>", HOSTILE), STALL]
    ) as server:
        terminal = Terminal(server, "run", "go")
        terminal.expect("Allow?")
        terminal.type("y\r")
        terminal.expect("\x1b[1mBold\x1b[0m List<int>")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.finish() == 130
    assert os.path.exists("made")
    assert b"]0;title" not in terminal.output


def test_chat_on_a_terminal_is_steered_and_stopped():
    with Loopback([*deltas("Thinking aloud"), STALL], text("Steered.")) as server:
        terminal = Terminal(server, "chat")
        terminal.expect(">")
        terminal.type("first\r")
        terminal.expect("Thinking aloud")
        terminal.type("second\r")
        terminal.expect("> second")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("Steered.")
        terminal.type("/exit\r")
        assert terminal.finish() == 0
    assert [m["content"] for m in server.requests[1].json["messages"][1:]] == [
        "first",
        "Thinking aloud",
        f"{STOPPED}\n\nsecond",
    ]


def test_chat_recalls_stored_prompts_takes_several_lines_and_offers_the_same_command():
    headrace("run", "earlier", replies=[text("ok")])
    old_history = Path(os.environ["HEADRACE_HOME"], "chat-history")
    old_history.write_text("+deleted long ago")
    flags = ["--instructions", "It's $HOME; " * 12, "--disallowed-tools", "Read(a b/**)", "--max-turns", "3"]
    with Loopback(text("Done.")) as server:
        terminal = Terminal(server, "chat", *flags)
        terminal.expect(">")
        for _ in range(300):  # The store is read in the background, and until then Up does nothing.
            terminal.type("\x1b[A")
            terminal.read(0.1)
            if b"earlier" in terminal.output:
                break
        terminal.type("\x1b\rmore\r")
        terminal.expect("Done.")
        terminal.type("\x04")
        assert terminal.finish() == 0
    assert server.requests[0].json["messages"][-1]["content"] == "earlier\nmore"
    offered = terminal.output.decode().partition("To go on: ")[2].partition("\x1b")[0]
    assert shlex.split(offered)[:-1] == ["headrace", "chat", *flags, "--resume"]
    assert not old_history.exists()


@pytest.mark.parametrize(
    "store", ["redis://me:{}@host/0", "redis://:{}@host", "redis://host?password={}&db=1"]
)
def test_the_command_for_going_on_holds_no_password(store):
    with chat.make_context("chat", ["--store", store.format("hunter2")]):
        assert shlex.split(_same_command())[2:] == ["--store", store.format("PASSWORD")]


@pytest.mark.parametrize(("command", "early"), [(["run", "go"], "y\r"), (["chat"], "go\ra")])
def test_keys_typed_before_a_question_do_not_answer_it(command, early):
    with Loopback([Pause(0.3), *calls(("Bash", {"command": "touch made"}))], text("Refused.")) as server:
        terminal = Terminal(server, *command)
        terminal.expect("\x1b[")
        terminal.type(early)
        terminal.expect("Allow?")
        time.sleep(0.5)
        terminal.type("\r")
        terminal.expect("Refused.")
        if command == ["chat"]:
            terminal.process.terminate()
        assert terminal.finish() == 0
    assert not os.path.exists("made")


def test_ctrl_c_ends_a_chat_that_waits_on_a_pipe():
    with Loopback(text("One.")) as server:
        command = [sys.executable, "-m", "headrace", "chat"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=os.environ | server.env, bufsize=0
        ) as process:
            process.stdin.write(b"go\n")
            assert process.stdout.readline() == b"One.\n"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
