"""A session's events as plain text, for a pipe. `Screen` adds what a terminal can do."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..faces.session import SessionEvent
from ..messages import payloads as p
from .common import INTERRUPTED
from .safe_text import json_line, one_line, printable

LINE_WIDTH = 100


def call_summary(name: str, arguments: dict[str, Any] | None) -> str:
    values = [value if isinstance(value, str) else json_line(value) for value in (arguments or {}).values()]
    return one_line(f"{name}({', '.join(values)})", LINE_WIDTH)


class Transcript:
    """The model's text goes to standard output as it comes, and everything else to standard error."""

    def __init__(self) -> None:
        self.exit_code = 0
        self._streamed = 0
        self._line_is_open = False

    def write(self, text: str) -> None:
        if text := printable(text):
            sys.stdout.write(text)
            self._line_is_open = not text.endswith("\n")

    def end_message(self) -> None:
        if self._line_is_open:
            self.write("\n")

    def note(self, text: str, style: str = "dim") -> None:
        self.flush()
        click.echo(text, err=True)

    def activity(self, text: str) -> None:
        """What is going on for the moment: thinking, or a command's output."""

    def flush(self) -> None:
        sys.stdout.flush()

    def show(self, event: SessionEvent) -> None:
        indent = "    " if event.agent_id else ""
        match event.data:
            case p.AssistantMessageDeltaData(_, text) if not event.agent_id:
                self._streamed += len(text)
                self.write(text)
            case (
                p.AssistantMessageDeltaData(_, text)
                | p.AssistantReasoningDeltaData(_, text)
                | p.ToolExecutionPartialResultData(_, text)
            ):
                self.activity(printable(text))
            case p.ToolExecutionProgressData(_, text):
                self.activity(printable(text) + "\n")
            case p.AssistantMessageData(content=content, finish_reason=reason) if not event.agent_id:
                self.write(content[self._streamed :])
                self._streamed = 0
                self.end_message()
                if reason == "length":
                    self.note("Warning: the token limit cut this answer short (max_tokens).", "yellow")
            case p.AssistantMessageRetractedData(reason=why) if not event.agent_id:
                self._streamed = 0
                self.end_message()
                self.note(f"That answer was withdrawn: {one_line(why, LINE_WIDTH)}", "yellow")
            case p.ToolExecutionStartData(_, name, arguments):
                self.note(f"{indent}● {call_summary(name, arguments)}", "cyan")
            case p.ToolExecutionCompleteData(_, name, _, result, error):
                text = error.message if error else result.content if result else ""
                lines = text.count("\n", 0, len(text) - 1) + 1
                brief = f"{lines} lines" if lines > 1 and not error else one_line(text, LINE_WIDTH) or "done"
                self.note(f"{indent}  └ {printable(name)}: {brief}", "red" if error else "dim")
            case p.ModelCallRetryData(model=model, delay=delay, error=problem):
                retry = f"Trying {printable(model)} in {delay.total_seconds():.1f} s"
                self.activity(f"{retry}: {one_line(problem, LINE_WIDTH)}\n")
            case p.SessionCompactionCompleteData(success=True):
                self.note("The conversation was summarised to fit the model's context.")
            case p.SessionErrorData(message=message):
                self.exit_code = 1
                self.note(f"Error: {printable(message)}", "red")
            case p.AbortData():
                self.exit_code = INTERRUPTED
                self.note("Stopped.", "yellow")
