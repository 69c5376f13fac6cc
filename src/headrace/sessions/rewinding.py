"""Finds the place of a message in a session's two sequences, and takes back what follows."""

from __future__ import annotations

from collections.abc import Iterable

from ..core.store import SessionInfo, Store
from ..exceptions import UserError
from ..messages import ModelMessage, ModelResponse, UserPromptPart
from ..messages import payloads as p
from ..messages.record import Record
from .events import SessionEvent
from .ledger import Ledger, Rewound
from .stored import PAGE, read_events
from .writer import SessionWriter

_ID_PREFIX = 24


class Cut(Record, frozen=True):
    record: Rewound
    kept: list[SessionEvent]
    removed: list[SessionEvent]


def turn_id_prefix(prompt_id: str, turn: int) -> str:
    """`query()` names its messages with this and 8 more hex digits, so that each can be found again."""
    return f"{prompt_id[:_ID_PREFIX]}{turn & 0xFFFF:04x}"


def standing(events: Iterable[SessionEvent]) -> list[SessionEvent]:
    """The events that no rewind has taken back."""
    kept: list[SessionEvent] = []
    for event in events:
        if isinstance(event.data, p.SessionSnapshotRewindData):
            while kept and kept[-1].cursor > event.data.up_to_cursor:
                kept.pop()
        else:
            kept.append(event)
    return kept


async def _events_back_to(store: Store, info: SessionInfo, prompt_id: str | None) -> list[SessionEvent]:
    """The standing events, at least from the prompt before this one. Most rewinds go back only a little."""
    span = PAGE if prompt_id else info.cursor
    while True:
        events = standing([event async for event in read_events(store, info, max(0, info.cursor - span))])
        prompts = [event.data.message_id for event in events if isinstance(event.data, p.UserMessageData)]
        if span >= info.cursor or prompt_id in prompts[1:]:
            return events
        span *= 8


async def locate_cut(store: Store, info: SessionInfo, ledger: Ledger, message_id: str, keep: bool) -> Cut:
    """Before a prompt, or with `keep`, after any message."""
    events = await _events_back_to(store, info, None if keep else message_id)
    messages = ledger.journal.messages
    places = {
        part.id: index
        for index, message in enumerate(messages)
        for part in message.parts
        if isinstance(part, UserPromptPart) and part.id
    }
    prompts = [event for event in events if isinstance(event.data, p.UserMessageData)]

    def cut(cursor: int, length: int | None = None, *, mid_run: bool = False) -> Cut:
        later = [event.data.message_id for event in prompts if event.cursor > cursor]
        removed = [event for event in events if event.cursor > cursor]
        if length is None:  # A prompt that a hook refused was shown, but is not in the history.
            length = min((places[id] for id in later if id in places), default=len(messages))
        if length == len(messages) and any(isinstance(e.data, p.AssistantMessageData) for e in removed):
            raise UserError(
                "This part of the session was stored without its prompts' ids, so it cannot be cut."
            )
        return Cut(Rewound(length, later, mid_run), events[: len(events) - len(removed)], removed)

    if prompt := next((event for event in prompts if event.data.message_id == message_id), None):
        if not keep:
            return cut(prompt.cursor - 1, mid_run=prompt.data.delivery == "steering")
        entered = message_id in places
        return cut(prompt.cursor, places[message_id] + 1 if entered else None, mid_run=entered)
    if not (keep and (found := _find_turn(events, message_id))):
        wanted = "message" if keep else "prompt"
        raise UserError(f"The session has no {wanted} {message_id[:64]!r}, or it was taken back already.")
    prompt_id, turn, run = found
    ends = [e for e in run if isinstance(e.data, p.AssistantTurnEndData) and not e.agent_id]
    if not ends or int(ends[-1].data.turn_id) <= turn:
        return cut(run[-1].cursor)
    cursor = max((e.cursor for e in ends if int(e.data.turn_id) <= turn), default=run[0].cursor)
    return cut(cursor, _end_of_turn(messages, places[prompt_id], turn), mid_run=True)


def _find_turn(events: list[SessionEvent], message_id: str) -> tuple[str, int, list[SessionEvent]] | None:
    """The prompt that a reply's message belongs to, the number of its turn, and all of that run's events."""
    runs: list[list[SessionEvent]] = []
    for event in events:
        if isinstance(event.data, p.UserMessageData) and event.data.delivery != "steering":
            runs.append([])
        if runs:
            runs[-1].append(event)
    for run in runs:
        prompt_id, turn = run[0].data.message_id, 0
        for event in run:
            if isinstance(event.data, p.AssistantTurnStartData) and not event.agent_id:
                turn = int(event.data.turn_id)
            named = isinstance(event.data, p.AssistantMessageData) and event.data.message_id == message_id
            if named or message_id.startswith(turn_id_prefix(prompt_id, turn)):
                return prompt_id, turn, run
    return None


def _end_of_turn(messages: list[ModelMessage], prompt: int, turn: int) -> int:
    """Each turn that another follows has added one response, and its calls' results."""
    end = prompt + 1
    for index, message in enumerate(messages[prompt:], prompt):
        if turn and isinstance(message, ModelResponse):
            turn, end = turn - 1, index + 1 + bool(message.tool_calls)
    return end


def rewind(writer: SessionWriter, cut: Cut) -> None:
    """The log only grows: one record tells the model's side, and one event the viewers'."""
    writer.enter(cut.record)
    up_to = cut.kept[-1].cursor if cut.kept else 0
    event = writer.add(p.SessionSnapshotRewindData(up_to, cut.record.prompt_ids, len(cut.removed)))
    writer.recorder.update(idle_cursor=event.cursor)
    if not any(isinstance(each.data, p.UserMessageData) for each in cut.kept):
        writer.recorder.update(summary=None)
