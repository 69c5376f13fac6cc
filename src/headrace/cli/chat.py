"""`headrace chat`: a conversation whose input line stays open while the reply streams."""

from __future__ import annotations

import asyncio
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import replace

import click
from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from rich.text import Text

from ..core.tasks import in_thread, stop
from ..exceptions import HeadraceError
from ..faces.options import AgentOptions
from ..faces.session import Client, Session
from ..stores import home_folder
from .approval import CHOICES, Question
from .common import agent_options, keywords, on_interrupt, resume_options
from .run import answer
from .safe_text import printable
from .screen import FRAME_SECONDS, Screen
from .transcript import Transcript

SECONDS_TO_READ = 0.3  # An Enter that comes sooner after a question was meant for something else.
HELP = (
    "Type while it answers to steer it. Ctrl-C stops the turn, Ctrl-D leaves, /model NAME changes the model."
)


@click.command()
@agent_options
@resume_options
def chat(options: AgentOptions) -> None:
    """Talk with an agent. When piped, each line of input is a prompt."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    sys.exit(asyncio.run(_converse(options) if interactive else _answer_lines(options)))


async def _answer_lines(options: AgentOptions) -> int:
    transcript = Transcript()
    async with Client(**keywords(options)) as client:
        session = await client.create_session(streaming=True)
        while not transcript.exit_code and (line := await in_thread(sys.stdin.buffer.readline)):
            if prompt := line.decode("utf-8-sig", "replace").strip():
                await answer(session, prompt, transcript)
    return transcript.exit_code


async def _converse(options: AgentOptions) -> int:
    screen = Screen()
    options = replace(options, can_use_tool=options.can_use_tool or screen.approvals.can_use_tool)
    async with Client(**keywords(options)) as client:
        session = await client.create_session(streaming=True, on_event=screen.show)
        screen.note(HELP)
        with patch_stdout(raw=True):
            await InputLine(session, screen).serve()
    again = ["headrace", "chat", "--resume", session.session_id]
    for name in "model", "store":
        if isinstance(value := getattr(options, name), str) and "@" not in value:  # That may be a password.
            again += f"--{name}", value
    screen.note(f"To go on: {shlex.join(again)}")
    return 0


class InputLine:
    """The preview of the reply is drawn as part of the prompt, so that the two never fight for the cursor."""

    def __init__(self, session: Session, screen: Screen) -> None:
        self._session = session
        self._screen = screen
        self._preview = ""
        self._asked: Question | None = None
        self._asked_at = 0.0
        self._draft = Document()
        history = home_folder() / "chat-history"
        history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        history.touch(mode=0o600)
        # Enter and Ctrl-C do not end the prompt, so that no key is lost between two lines.
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        keys.add("c-c")(self._interrupt)
        keys.add("<sigint>")(self._interrupt)  # What Ctrl-C becomes at a moment when output is being printed.
        self._prompt = PromptSession[str](
            self._message, history=FileHistory(history), key_bindings=keys, erase_when_done=True
        )

    def _message(self) -> ANSI:
        return ANSI(CHOICES if self._asked else f"{self._preview}\x1b[1m> \x1b[0m")

    async def serve(self) -> None:
        drawing = asyncio.create_task(self._draw())
        try:
            with on_interrupt(self._prompt.app.exit), suppress(EOFError):
                await self._prompt.prompt_async()
        finally:
            await stop([drawing])

    async def _draw(self) -> None:
        screen, console = self._screen, self._screen.console
        while True:
            screen.tick()
            if (question := screen.approvals.question) and question is not self._asked:
                console.print(question.description())
            if question is not self._asked:
                self._turn_to(question)
            with console.capture() as capture:
                console.print(screen.preview())
            if capture.get() != self._preview:
                self._preview = capture.get()
                self._prompt.app.invalidate()
            await asyncio.sleep(FRAME_SECONDS)

    def _turn_to(self, question: Question | None) -> None:
        """What was being typed is set aside during a question, and is not taken for the answer."""
        buffer = self._prompt.default_buffer
        if not self._asked:
            self._draft = buffer.document
        buffer.document = Document() if question else self._draft
        self._asked, self._asked_at = question, time.monotonic()
        self._prompt.app.invalidate()

    def _interrupt(self, event: KeyPressEvent) -> None:
        event.current_buffer.reset()
        self._session.interrupt()

    def _enter(self, event: KeyPressEvent) -> None:
        line = event.current_buffer.text.strip()
        event.current_buffer.reset(append_to_history=not self._asked)
        if self._asked:
            if time.monotonic() - self._asked_at > SECONDS_TO_READ:
                self._asked.answer(line)
        elif line in ("/exit", "/quit"):
            event.app.exit()
        elif line:
            event.app.create_background_task(self._say(line))

    async def _say(self, line: str) -> None:
        self._screen.console.print(Text(f"\n> {printable(line)}\n", "bold"))
        try:
            if line.startswith("/model "):
                await self._session.set_model(line.removeprefix("/model ").strip())
            else:
                await self._session.send(line, mode="immediate")
        except HeadraceError as error:
            self._screen.note(f"Error: {printable(str(error))}", "red")
