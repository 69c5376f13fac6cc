"""The chat's input line, which stays open while the reply streams."""

from __future__ import annotations

import asyncio
import time
from contextlib import nullcontext, suppress

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.rule import Rule
from rich.text import Text

from ..core.tasks import stop
from .chat_commands import COMMANDS, Chat, command_in
from .common import on_interrupt
from .completion import ChatCompleter, completes
from .prompt_history import PromptHistory
from .questions import Question
from .safe_text import printable
from .screen import FRAME_SECONDS

SECONDS_TO_READ = 0.3  # An Enter that comes sooner after a question was meant for something else.
SECONDS_AFTER_ESCAPE = 0.05  # A key that follows sooner was pressed with Alt.


class InputLine:
    """The preview of the reply is drawn as part of the prompt, so that the two never fight for the cursor."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._preview = ""
        self._asked: Question | None = None
        self._invitation = ""
        self._asked_at = 0.0
        self._draft = Document()
        chat.put_back = self._put_back
        # Enter and Ctrl-C do not end the prompt, so that no key is lost between two lines.
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("escape", filter=~is_searching)(self._escape)
        keys.add("c-c")(self._interrupt)
        keys.add("<sigint>")(self._interrupt)
        self._prompt: PromptSession[str] = PromptSession(
            self._message,
            history=PromptHistory(chat.client, chat.session.session_id),
            key_bindings=keys,
            erase_when_done=True,
            completer=ChatCompleter(chat),
            complete_while_typing=Condition(lambda: completes(self._prompt.default_buffer.document)),
        )
        # While output is printed, the terminal would edit lines by itself, and swallow keys such as Ctrl-D.
        vars(self._prompt.app.input)["cooked_mode"] = nullcontext
        self._prompt.default_buffer.accept_handler = self._enter
        self._prompt.app.ttimeoutlen = self._prompt.app.timeoutlen = SECONDS_AFTER_ESCAPE

    def _message(self) -> ANSI:
        return ANSI(
            f"\x1b[1m{self._invitation}\x1b[0m" if self._asked else f"{self._preview}\x1b[1m> \x1b[0m"
        )

    async def serve(self) -> None:
        drawing = asyncio.create_task(self._draw())
        try:
            with on_interrupt(self._chat.left.set), suppress(EOFError):
                await self._prompt.prompt_async()
        finally:
            await stop([drawing])

    async def _draw(self) -> None:
        chat, app = self._chat, self._prompt.app
        screen, console = chat.screen, chat.screen.console
        while not (chat.left.is_set() and app.is_running):
            screen.tick()
            if (question := screen.questions.next) and question is not self._asked:
                screen.ask(question)
            if question is not self._asked or (question and question.invitation != self._invitation):
                self._turn_to(question)
            await chat.status.refresh()
            with console.capture() as capture:
                console.print(
                    screen.preview(), Rule(Text(chat.status.line(), "dim"), style="dim", align="left")
                )
            if capture.get() != self._preview:
                self._preview = capture.get()
                app.invalidate()
            await asyncio.sleep(FRAME_SECONDS)
        app.exit(result="")

    def _turn_to(self, question: Question | None) -> None:
        """What was being typed is set aside during a question, and is not taken for the answer."""
        buffer = self._prompt.default_buffer
        if not self._asked:
            self._draft = buffer.document
        elif self._asked.answered and not question:  # What was typed since the answer is for the chat.
            self._draft = Document(self._draft.text + buffer.text.removeprefix(self._asked.suggestion))
        buffer.document = Document(question.suggestion) if question else self._draft
        self._asked, self._asked_at = question, time.monotonic()
        self._invitation = question.invitation if question else ""
        self._prompt.app.invalidate()

    def _put_back(self, text: str) -> None:
        """Before anything that has been typed since."""
        buffer = self._prompt.default_buffer
        joined = Document("\n".join(filter(None, [text, (self._draft if self._asked else buffer).text])))
        if self._asked:
            self._draft = joined
        else:
            buffer.document = joined

    def _escape(self, event: KeyPressEvent) -> None:
        if event.current_buffer.complete_state:
            event.current_buffer.cancel_completion()
        else:
            self._stop()

    def _interrupt(self, event: KeyPressEvent) -> None:
        if not (event.current_buffer.text or self._asked or self._chat.session.busy):
            self._chat.screen.note("Ctrl-D leaves.")
        event.current_buffer.reset()
        self._stop()

    def _stop(self) -> None:
        if self._asked:
            self._asked.dismiss()
        else:
            self._chat.session.interrupt()

    def _enter(self, buffer: Buffer) -> bool:
        if self._asked and self._asked.answered and not self._chat.screen.questions.next:
            self._turn_to(None)
        line, asked, start = buffer.text, self._asked, self._prompt.app.create_background_task
        buffer.reset(Document(asked.suggestion if asked else ""), append_to_history=not asked)
        command = command_in(line)
        if asked and not (command and command[1] in COMMANDS and self._chat.session.busy):
            if time.monotonic() - self._asked_at > SECONDS_TO_READ and not asked.answered:
                if not asked.suggestion:  # The line itself is drawn over.
                    self._chat.screen.note(printable(asked.invitation + line), "default")
                start(asked.answer(line.strip()))
        elif line.strip():
            start(self._chat.take(line))
        return True  # The line has been reset already.
