"""`headrace chat`, as a person at a terminal uses it."""

import os
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from headrace.cli import screen
from headrace.cli.diff_view import coloured
from headrace.cli.mentions import attachments_for
from headrace.cli.transcript import result_lines
from headrace.messages import UserPromptPart
from headrace.messages import payloads as p
from headrace.sessions.attachments import as_typed, load
from tests.cli.terminal import Terminal
from tests.loopback import STALL, Loopback, calls, deltas, text
from tests.tools.running import make


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, {"notes.txt": "low\ntide\n"}))


def edit(old, new):
    return calls(("Edit", {"file_path": "notes.txt", "old_string": old, "new_string": new}))


def prompts(request):
    return [each["content"] for each in request.json["messages"] if each["role"] == "user"]


def test_a_diff_is_approved_and_after_a_restart_undone():
    notes = Path("notes.txt")
    replies = text("Hello there."), edit("low", "high"), text("Changed."), text("Fresh.")
    with Loopback(*replies) as server:
        with Terminal(server, "chat") as terminal:
            terminal.sees_line(">")
            terminal.type("hello\r")
            terminal.sees("Hello there.")
            terminal.type("change @not")
            terminal.sees("notes.txt")
            terminal.type("\t\r")
            terminal.sees(f"Edit {notes.resolve()}\n      1 - low\n      1 + high\n      2   tide\n")
            row = terminal.text.split("\n").index("      1 + high")
            assert [terminal.screen.buffer[y][10].fg for y in (row - 1, row)] == ["red", "green"]
            terminal.answer("Allow?", "y")
            terminal.sees("Changed.")
            terminal.sees("openai-chat:test · context 15")
            terminal.type("\x04")
            assert terminal.finish() == 0
        assert "low\ntide" in str(prompts(server.requests[1])[-1])
        assert notes.read_text() == "high\ntide\n"
        again = shlex.split(terminal.output.decode().partition("To go on: ")[2].partition("\x1b")[0])

        with Terminal(server, *again[1:]) as terminal:
            terminal.sees("context 15")
            assert "> hello\n\nHello there.\n\n> change @notes.txt\n\n● Edit(notes.txt)" in terminal.text
            notes.write_text("mine")
            terminal.type("/undo\r")
            terminal.sees("changed since")
            terminal.answer("Take back the prompt, and leave every file", "n")
            terminal.expect("Nothing was undone.")  # The next keys may come before the line is drawn again.
            notes.write_text("high\ntide\n")
            terminal.type("/undo\r")
            terminal.sees("restores notes.txt\nWhat commands and other tools did is not undone.")
            terminal.answer("Undo?", "y")
            terminal.sees_line("> change @notes.txt")
            assert notes.read_text() == "low\ntide\n"
            terminal.type("\x15other\r")
            terminal.sees("Fresh.")
    assert prompts(server.requests[-1]) == ["hello", "other"]


def test_the_commands_a_saved_rule_and_escape():
    def bash(command):
        return calls(("Bash", {"command": command}))

    settings = Path(os.environ["HEADRACE_HOME"], "settings.yaml")
    replies = bash("ls missing"), bash("ls notes.txt"), [*deltas("Thinking aloud"), STALL]
    with (
        Loopback(*replies, text("Second."), text("A summary."), bash("ls ."), text("Third.")) as server,
        Terminal(server, "chat") as terminal,
    ):
        terminal.sees_line(">")
        terminal.type("first\r")
        terminal.answer("Allow?", "s")
        terminal.answer("Save and allow", "")
        terminal.sees("No such file or directory\n  └ [Exit code 2.]")
        terminal.sees("Thinking aloud")
        assert settings.read_text() == "allowed_tools:\n  - Bash(ls *)\n"
        terminal.type("/clear\rdraft\x1b")
        terminal.sees("still working")
        terminal.sees("Stopped.")
        terminal.sees_line("> draft")
        terminal.type("\r")
        terminal.sees("Second.")
        terminal.type("/cost\r/compact\r")
        terminal.sees("4 requests")
        terminal.sees("was summarised")
        terminal.type("/mode acceptedits\r/clear\rthird\r")
        terminal.sees("Third.")
        terminal.sees("context 15 · acceptEdits")
        assert prompts(server.requests[-1]) == ["third"]
        terminal.type("/resume\r")
        terminal.sees("/resume ID")
        id = terminal.text.rpartition("> /resume\n")[2].split()[0]
        terminal.type(f"/resume {id}\r")
        terminal.sees("Second.", times=2)
        terminal.type("/nothing\r")
        terminal.sees("There is no /nothing")
        terminal.type("\x15/exit\r")
        assert terminal.finish() == 0
    assert f"--resume {id}" in terminal.output.decode()


def test_a_long_silence_and_a_waiting_prompt_are_shown(monkeypatch):
    def preview(*payloads):
        for data in payloads:
            shown.show(SimpleNamespace(data=data, agent_id=None))
        with (console := Console(width=80)).capture() as capture:
            console.print(shown.preview())
        return capture.get()

    shown = screen.Screen(shows_prompts=True)
    started = (
        p.UserMessageData("1", "go"),
        p.ModelCallStartData("1", "m"),
        p.UserMessageQueuedData("2", "more"),
    )
    assert "> more (waiting)" in preview(*started)
    assert "sent nothing" not in preview()
    monkeypatch.setattr(screen, "LONG_SILENCE", -1)
    assert "sent nothing" in preview()
    assert "more" not in preview(p.UserMessageWithdrawnData("2"))
    assert preview(p.SessionIdleData()) == ""


def test_a_mention_attaches_no_secret_and_is_recalled_as_it_was_typed(tmp_path):
    make(tmp_path, {".env": "x", "a b.md": "x", "private/c": "x", "src/d": "x"})
    prompt = 'See (@notes.txt), @"a b.md" @src @.env @private/c @no/such, @decorator, me@notes.txt'
    attachments, notes = attachments_for(prompt, tmp_path, ["Read(private)"])
    assert [Path(each["path"]).name for each in attachments] == ["notes.txt", "a b.md", "src"]
    assert [note.split()[0] for note in notes[3:]] == [".env", "private/c", "There"]
    for each in attachments:
        assert as_typed(UserPromptPart([prompt, load(each, tmp_path)]).text) == prompt


def test_a_failed_command_shows_the_end_of_its_output():
    output = "".join(f"line {n}\r\n" for n in range(50)) + "10%\r\x1b[31m100%\n[Exit code 1.]"
    lines = result_lines("Bash", output, failed=True)
    assert (lines[:2], lines[-2:]) == (["… 32 more lines", "line 32"], ["100%", "[Exit code 1.]"])


def test_space_at_the_end_of_a_changed_line_is_marked():
    (line,) = coloured("--- a\n+++ a\n@@ -0,0 +7,1 @@\n+x  \n")
    assert (line.plain, line.spans[-1][:2]) == ("      7 + x  ", (11, 13))
