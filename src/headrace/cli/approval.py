"""Asks the person at the terminal whether a tool may run."""

from __future__ import annotations

import asyncio
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app_session
from prompt_toolkit.input.typeahead import clear_typeahead
from rich.text import Text

from ..capabilities import PermissionResultAllow, PermissionResultDeny, ToolPermissionContext
from ..core.tasks import Signal
from ..messages.payloads import PermissionRequest
from .safe_text import json_line, spelled_out

CHOICES = "Allow? [y]es, [a]lways in this session, [n]o, or say what to do instead: "


class Question:
    def __init__(self, request: PermissionRequest) -> None:
        self.request = request
        self.decision: asyncio.Future[PermissionResultAllow | PermissionResultDeny] = asyncio.Future()

    def description(self) -> Text:
        """Every argument, whole, with nothing hidden: this is what the user agrees to."""
        text = Text(f"{spelled_out(self.request.tool_name)} needs approval. ", "bold yellow")
        text.append(spelled_out(self.request.reason), "not bold")
        for name, value in (self.request.arguments or {}).items():
            shown = spelled_out(value).replace("\n", "\n    ") if isinstance(value, str) else json_line(value)
            text.append(f"\n  {spelled_out(name)}: ", "not bold dim default").append(
                shown, "not bold default"
            )
        if scope := self.request.session_scope:
            text.append(f"\n'Always' covers {spelled_out(scope)}.", "not bold dim default")
        return text

    def answer(self, line: str) -> None:
        word = line.strip().lower()
        if word in ("y", "yes", "a", "always"):
            self.decide(PermissionResultAllow(for_session=word.startswith("a")))
        else:
            self.decide(PermissionResultDeny(message="" if word in ("", "n", "no") else line))

    def decide(self, decision: PermissionResultAllow | PermissionResultDeny) -> None:
        if not self.decision.done():
            self.decision.set_result(decision)

    async def ask_alone(self) -> None:
        # Keys that were typed before the question was there are no answer to it.
        keyboard = get_app_session().input
        with keyboard.raw_mode():
            while keyboard.read_keys():
                pass
        clear_typeahead(keyboard)
        try:
            self.answer(await PromptSession[str]().prompt_async(CHOICES, handle_sigint=False))
        except (KeyboardInterrupt, EOFError):
            self.decide(PermissionResultDeny(interrupt=True))


class Approvals:
    def __init__(self) -> None:
        self._question: Question | None = None
        self._requests: dict[str, PermissionRequest] = {}
        self._shown = Signal()

    @property
    def question(self) -> Question | None:
        return self._question if self._question and not self._question.decision.done() else None

    def shown(self, request_id: str, request: PermissionRequest) -> None:
        self._requests[request_id] = request
        self._shown.wake()

    async def can_use_tool(
        self, tool_name: str, input: dict[str, Any], context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        # The question waits for its event, so that it comes after all that the model said before it.
        while context.request_id not in self._requests:
            await self._shown.wait()
        while self.question:
            await asyncio.wait([self.question.decision])
        self._question = Question(self._requests.pop(context.request_id))
        return await self._question.decision
