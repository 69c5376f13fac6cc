"""What outlasts a single run: the history, open capabilities, and the tools' state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from ..messages import LifecycleEvent, ModelMessage, ModelRequest, UserPromptPart
from .capability import AnyCapability
from .effects import DIRECT, Effects
from .history import mended

T = TypeVar("T")


class Conversation:
    """A session has one for its whole life. A bare agent's run and a sub-agent each have their own."""

    __slots__ = (
        "_exits",
        "_state",
        "capabilities",
        "cwd",
        "effects",
        "id",
        "journal",
        "messages",
        "parent",
        "resumed",
        "sink",
        "steering",
    )

    def __init__(
        self, id: str, cwd: Path, messages: Iterable[ModelMessage] = (), parent: Conversation | None = None
    ) -> None:
        self.id = id
        self.cwd = cwd
        self.parent = parent
        self.effects: Effects = DIRECT
        self.messages = mended(messages)
        self.resumed = bool(self.messages)
        self.capabilities: list[AnyCapability] = []
        self.steering: list[UserPromptPart] = []
        """Prompts that join the run before its next request, if it makes one."""
        self.journal: Callable[[ModelMessage], None] | None = None
        """Told of each addition to the history before any event about it. A session stores it."""
        self.sink: Callable[[LifecycleEvent], None] | None = None
        self._state: dict[Callable[..., Any], Any] = {}
        self._exits: AsyncExitStack | None = None

    async def open(self, capabilities: Sequence[AnyCapability]) -> None:
        """Call `close` even if this fails."""
        for capability in capabilities:
            if capability.overrides("for_conversation"):
                capability = await self._exit_stack().enter_async_context(capability.for_conversation(self))
            self.capabilities.append(capability)

    async def close(self) -> None:
        if self._exits:
            await self._exits.aclose()

    def _exit_stack(self) -> AsyncExitStack:
        self._exits = self._exits or AsyncExitStack()
        return self._exits

    def state(self, factory: Callable[[Conversation], T]) -> T:
        """The one `factory(conversation)`, shared with sub-agents. Its `aclose` runs at the end."""
        if self.parent:
            return self.parent.state(factory)
        if factory not in self._state:
            self._state[factory] = state = factory(self)
            if aclose := getattr(state, "aclose", None):
                self._exit_stack().push_async_callback(aclose)
        value: T = self._state[factory]
        return value

    def record(self, event: LifecycleEvent) -> None:
        """Report something on the stream, whether or not a run is under way."""
        if self.sink:
            self.sink(event)

    def add(self, message: ModelMessage) -> None:
        self.messages.append(message)
        if self.journal:
            # Instructions belong to the agent of the day, and would be stored again with every prompt.
            self.journal(
                replace(message, instructions=None) if isinstance(message, ModelRequest) else message
            )
