"""Going on with the prompts that another process left, and knowing when to give them up."""

from __future__ import annotations

import time
from collections.abc import Iterable

from ..core.journal import Answer, CallStarted, Step
from ..core.usage import RunUsage
from ..messages import ModelResponse
from ..messages.payloads import SessionErrorData
from .ledger import OfChild, SessionRecord, TakenOver
from .writer import SessionWriter

MAX_TAKEOVERS = 3
MAX_SECONDS_LEFT = 3600

DIED = SessionErrorData("interrupted", "The process that was answering this prompt died.")
LEFT = SessionErrorData("interrupted", "The session was resumed without going on with this prompt.")
TOO_LATE = SessionErrorData("interrupted", "No process went on with this prompt within an hour.")
TOO_OFTEN = SessionErrorData("interrupted", f"This prompt was given up after {MAX_TAKEOVERS} takeovers.")


def take_over(writer: SessionWriter) -> bool:
    """Whether there is work left that is still worth going on with."""
    ledger, found = writer.ledger, writer.recorder.found
    if not (ledger.pending and (writer.shown.prompts or not ledger.active)):
        return False
    if ledger.journal.next_step() is not Step.WAIT:
        # Only a server goes on unasked, so only it must know when to leave off.
        if writer.recorder.info.host and time.time() - found.modified > MAX_SECONDS_LEFT:
            writer.abandon("failed", TOO_LATE)
            return False
        counts = not (found.closed and _got_on(ledger.progress))
        if counts and ledger.progress.count(TakenOver(counts=True)) >= MAX_TAKEOVERS:
            writer.abandon("failed", TOO_OFTEN, with_the_queue=False)
        elif ledger.active:
            writer.enter(TakenOver(counts))
    writer.close_loose_ends(resuming=True)
    return True


def spent_on(progress: Iterable[SessionRecord]) -> RunUsage:
    """A prompt's limits count what earlier processes used."""
    usage = RunUsage()
    for record in map(_of_any_agent, progress):
        if isinstance(record, ModelResponse):
            usage.add(record.usage, record.model_name, record.provider_name)
        usage.tool_calls += isinstance(record, CallStarted)
    return usage


def _got_on(progress: Iterable[SessionRecord]) -> bool:
    """Whether the prompt has had a response or an answer since it was last taken over."""
    steps = [
        each for each in map(_of_any_agent, progress) if isinstance(each, ModelResponse | Answer | TakenOver)
    ]
    return bool(steps) and not isinstance(steps[-1], TakenOver)


def _of_any_agent(record: SessionRecord) -> SessionRecord:
    return record.record if isinstance(record, OfChild) else record
