"""`headrace chat`: a conversation whose input line stays open while the reply streams."""

from __future__ import annotations

import asyncio
import sys
from dataclasses import replace

import click
from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.history import FileHistory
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
    screen.note(f"To go on: headrace chat --resume {session.session_id}")
    return 0


class InputLine:
    """The preview of the reply is drawn as part of the prompt, so that the two never fight for the cursor."""

    def __init__(self, session: Session, screen: Screen) -> None:
        self._session = session
        self._screen = screen
        self._preview = ""
        self._asked: Question | None = None
        history = home_folder() / "chat-history"
        history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        history.touch(mode=0o600)
        self._prompt = PromptSession[str](self._message, history=FileHistory(history), erase_when_done=True)

    def _message(self) -> ANSI:
        return ANSI(CHOICES if self._asked else f"{self._preview}\x1b[1m> \x1b[0m")

    async def serve(self) -> None:
        drawing = asyncio.create_task(self._draw())
        try:
            with on_interrupt(lambda: self._prompt.app.exit(exception=EOFError())):
                while await self._take_line():
                    pass
        finally:
            await stop([drawing])

    async def _draw(self) -> None:
        screen, console = self._screen, self._screen.console
        while True:
            screen.tick()
            if (question := screen.approvals.question) and question is not self._asked:
                console.print(question.description())
            with console.capture() as capture:
                console.print(screen.preview())
            if (capture.get(), question) != (self._preview, self._asked):
                self._preview, self._asked = capture.get(), question
                self._prompt.app.invalidate()
            await asyncio.sleep(FRAME_SECONDS)

    async def _take_line(self) -> bool:
        try:
            line = (await self._prompt.prompt_async(handle_sigint=False)).strip()
        except KeyboardInterrupt:
            await self._session.abort()
            return True
        except EOFError:
            return False
        if self._asked:
            self._asked.answer(line)
        elif line in ("/exit", "/quit"):
            return False
        elif line.startswith("/model "):
            await self._change_model(line.removeprefix("/model ").strip())
        elif line:
            self._screen.console.print(Text(f"\n> {printable(line)}\n", "bold"))
            await self._session.send(line, mode="immediate")
        return True

    async def _change_model(self, model: str) -> None:
        try:
            await self._session.set_model(model)
            self._screen.note(f"The model is now {printable(model)}.")
        except HeadraceError as error:
            self._screen.note(f"Error: {printable(str(error))}", "red")
