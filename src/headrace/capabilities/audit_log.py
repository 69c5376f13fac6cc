"""A record of what each run did, as JSON Lines."""

from __future__ import annotations

import asyncio
import copy
import hashlib
import os
import re
import stat
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeAlias

import msgspec
from msgspec.structs import asdict

from ..core.capability import AbstractCapability, AnyCapability
from ..core.chain import Stage
from ..core.context import RunContext
from ..core.response_writer import Draft, chunk_of
from ..core.run import Run, run_of
from ..core.tasks import in_thread, join
from ..exceptions import HeadraceError
from ..messages import (
    CustomEvent,
    LifecycleEvent,
    LogEvent,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    PrivateEvent,
    SubagentEvent,
    SubagentLifecycle,
    ToolOutputEvent,
)
from ..messages.record import to_plain, well_formed
from .masking import Masker
from .redact import Redact

_CHUNKS = (PartStartEvent, PartDeltaEvent, ToolOutputEvent)
_STAMP = re.compile(rb'"run_id":"(\w+)","conversation_id":"[^"]*","line_id":"([\w-]+)"')
_encoder = msgspec.json.Encoder(enc_hook=to_plain)


Lines: TypeAlias = dict[str, bytes]
"""By their `line_id`."""


class AuditFile:
    """One run's way to the file."""

    def __init__(self, path: Path, run_id: str) -> None:
        self._path = path
        self._run_id = run_id

    def append(self, lines: list[bytes]) -> None:
        """One write to a file opened for appending, so that no other writer's lines come between."""
        if not lines:
            return
        with self._reporting("write"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                mode = os.fstat(file.fileno()).st_mode
                if stat.S_ISREG(mode) and mode & 0o077:
                    os.chmod(self._path, 0o600)
                file.write(b"".join(lines))

    def line_ids(self, last_bytes: int | None = None) -> set[str]:
        """Those of the run's lines that are in the file, or near its end."""
        ids: set[str] = set()
        run_id = self._run_id.encode()
        with self._reporting("read"):
            if not self._path.is_file():
                return ids
            with open(self._path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - last_bytes) if last_bytes else 0)
                while chunk := file.read(2**20) + file.readline():
                    found = _STAMP.findall(chunk) if run_id in chunk else ()
                    ids.update(id.decode() for owner, id in found if owner == run_id)
        return ids

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(f"Cannot {verb} the audit log {self._path}: {error.strerror}") from error


class WritesOnce(ABC):
    """The effects of a durable run, whose code is run again on each replay."""

    @abstractmethod
    async def write_once(self, file: AuditFile, lines: Lines, *, last: bool) -> None:
        """Append those that no earlier life has, before the next unit runs. `last` ones end the run."""


class AuditLog(AbstractCapability[Any]):
    """Appends a line for each event that reaches it, before passing the event on.

    What a `Redact` hides stays out of the file, on whichever side of this it stands. Without `deltas`,
    a part is written once, when it is whole or the run has ended.
    """

    _stage: Stage | None = None

    def __init__(self, path: str | os.PathLike[str], *, deltas: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self.deltas = deltas

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    async def run_stage(self, ctx: RunContext[Any], stage: Stage) -> None:
        self._begin(ctx)
        self._stage = stage
        await self._write(ctx, [self._run_start(ctx)])

        async def write(batch: list[LogEvent]) -> list[LogEvent]:
            await self._write(ctx, self._entries(batch))
            return batch

        await stage.run_batches(write)

    async def after_run(self, ctx: RunContext[Any]) -> None:
        run = ctx.run
        if self._stage:
            entries = self._entries(self._stage.inbox.unread)  # What a stop kept from reaching it.
            entries += self._redacted([*self._cut_parts()])
        else:
            self._begin(ctx)
            entries = [self._run_start(ctx)]
        end: dict[str, Any] = {"event_kind": "run_end", "outcome": run.outcome}
        if run.error:
            end["error"] = self._masker.text(well_formed(f"{type(run.error).__name__}: {run.error}"))
        await self._write(ctx, [*entries, end], last=True)

    def _begin(self, ctx: RunContext[Any]) -> None:
        around = list(_capabilities_around(run_of(ctx)))
        further_out = around[around.index(self) + 1 :]
        self._redactors = [each.redactor() for each in further_out if isinstance(each, Redact)]
        self._masker = Masker.of(ctx.run)
        self._file = AuditFile(self.path, ctx.run_id)
        place = [each for each in around if isinstance(each, AuditLog)].index(self)
        self._seed = f"{ctx.run_id} {place}".encode()
        self._repeats: Counter[str] = Counter()
        self._open: dict[tuple[tuple[str, ...], int], Draft] = {}
        """The parts that have begun and not ended, by the ids of their sub-agent and by index."""

    def _run_start(self, ctx: RunContext[Any]) -> dict[str, Any]:
        prompt = "\n".join(part.text for part in run_of(ctx).prompts)
        return {
            "event_kind": "run_start",
            "agent": run_of(ctx).config.name,
            "prompt": self._masker.text(prompt),
        }

    def _entries(self, batch: list[LogEvent]) -> list[dict[str, Any]]:
        for event in () if self.deltas else batch:
            self._follow(event)
        return self._redacted([event for event in batch if self._wants(event)])

    def _follow(self, event: LogEvent, agent: tuple[str, ...] = ()) -> None:
        if type(event) is PartDeltaEvent and (draft := self._open.get((agent, event.index))):
            draft.buffer.write(chunk_of(event.delta))
        elif type(event) is PartStartEvent:
            self._open[agent, event.index] = Draft(event.index, event.part)
        elif type(event) is PartEndEvent:
            self._open.pop((agent, event.index), None)
        elif type(event) is SubagentEvent:
            self._follow(event.event, (event.agent_id, event.parent_tool_use_id))

    def _cut_parts(self) -> Iterator[LogEvent]:
        """Each as a start with all its text, so that a secret which was cut in two is still held back."""
        for (agent, index), draft in self._open.items():
            start = PartStartEvent(index, draft.whole())
            yield SubagentEvent(agent[0], agent[1], start) if agent else start

    def _redacted(self, events: list[LogEvent]) -> list[dict[str, Any]]:
        for redactor in self._redactors:
            events = redactor.process(events)
        return [_entry(self._masker.record(e) if isinstance(e, LifecycleEvent) else e) for e in events]

    def _wants(self, event: LogEvent) -> bool:
        if type(event) in _CHUNKS:
            return self.deltas
        if isinstance(event, SubagentEvent | SubagentLifecycle):
            return self._wants(event.event)
        return not isinstance(event, PrivateEvent)

    async def _write(
        self, ctx: RunContext[Any], entries: list[dict[str, Any]], *, last: bool = False
    ) -> None:
        if not entries:
            return
        stamp = {"time": datetime.now(UTC), "run_id": ctx.run_id, "conversation_id": ctx.conversation_id}
        if isinstance(workflow := run_of(ctx).effects, WritesOnce):
            named = {self._line_id(entry): entry for entry in entries}
            lines = {
                id: _encoder.encode_lines([stamp | {"line_id": id} | each]) for id, each in named.items()
            }
            await workflow.write_once(self._file, lines, last=last)
            return
        text = _encoder.encode_lines([stamp | entry for entry in entries])
        writing = asyncio.create_task(in_thread(self._file.append, [text]))
        await join([writing])  # Even if we are stopped, or the run's last line could overtake these.
        writing.result()

    def _line_id(self, entry: dict[str, Any]) -> str:
        """It goes by content. On a replay, parallel calls may draw ids and interleave in another order."""
        content = hashlib.sha256(self._seed + _encoder.encode(entry | {"invocation_id": None})).hexdigest()[
            :16
        ]
        self._repeats[content] += 1
        return f"{content}-{self._repeats[content]}"


def _capabilities_around(run: Run | None) -> Iterator[AnyCapability]:
    """The run's capabilities, innermost first, and then those of the runs that it is a sub-agent of."""
    while run:
        yield from reversed(run.capabilities)
        run = run.parent


def _entry(event: LogEvent) -> dict[str, Any]:
    fields: dict[str, Any]
    if isinstance(event, CustomEvent):
        fields = {"name": event.name, "tool_call_id": event.tool_call_id, "payload": event.to_payload()}
    else:
        fields = asdict(event)
        fields.pop("origin", None)
        if "event" in fields:
            fields["event"] = _entry(fields["event"])
        if (part := fields.get("part")) and hasattr(part, "outcome"):
            # A tool may return any object. This is the form in which the model gets it.
            fields["part"] = asdict(part) | {"part_kind": part.part_kind, "content": to_plain(part.content)}
    return {"event_kind": event.event_kind} | fields
