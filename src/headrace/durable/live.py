"""Events inside a unit, where the agent's own chain cannot see them."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Self, TypeAlias

from ..capabilities import Redact
from ..capabilities.processors import processor_name
from ..core.capability import AnyCapability
from ..core.context import RunContext
from ..exceptions import UserError
from ..messages import AgentStreamEvent, PermissionRequested

LiveEvent: TypeAlias = AgentStreamEvent | PermissionRequested


class LiveEvents:
    """What the `event_stream_handler` of a durability reads: the events of one attempt at one unit."""

    def __init__(self, events: AsyncIterable[LiveEvent], unit: str, attempt: int) -> None:
        self.unit = unit
        """The same for every attempt, and for no other unit of any run."""
        self.attempt = attempt
        """It starts at 1 and grows, but may skip numbers. The highest one's events are those that count."""
        self.index = -1
        """The place of the latest event in this attempt."""
        self._events = aiter(events)

    @property
    def key(self) -> str:
        """Names the latest event. Another attempt uses the same keys again."""
        return f"{self.unit}/{self.index}"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> LiveEvent:
        event = await anext(self._events)
        self.index += 1
        return event


LiveHandler: TypeAlias = Callable[[RunContext[Any], LiveEvents], Awaitable[object]]


def redactions(capabilities: Iterable[AnyCapability]) -> list[AnyCapability]:
    return [each for each in capabilities if isinstance(each, Redact)]


def refuse_processors(capabilities: Iterable[AnyCapability]) -> None:
    for capability in capabilities:
        if name := processor_name(capability):
            raise UserError(
                f"{name} may change the stream, but it runs in the workflow and cannot see the live events "
                "that go to the store and to the durability's handler. Say what applies to those: give the "
                "durability live_processors=[...], or live_processors=[] if only Redact should."
            )
