"""Gets a decision on a call that the rules and the mode leave open."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, Protocol
from weakref import WeakKeyDictionary

import msgspec

from ...core import questions
from ...core.context import RunContext
from ...core.journal import Allowed, Answer, OpenCall
from ...core.run import Run, run_of
from ...core.tasks import in_thread
from ...core.tool import ToolCall
from ...exceptions import ModelRetry, ToolDenied, ToolError
from ...messages import FileChange, PermissionCompleted, PermissionOutcome, Question, ToolCallPart
from ...messages.questions import Answerer
from ...messages.record import to_plain
from ...tools import BUILTINS
from ...tools.builtin import BuiltinTool
from ...tools.cutting import Cutter
from ...tools.edit import EDIT, WRITE, Revision, propose
from ...tools.paths import as_written
from ...tools.read import READ
from ..masking import Masker
from .decisions import CanUseTool, ToolPermissionContext, as_answer, consult_all
from .legibility import ILLEGIBLE, is_legible

_turns_to_ask: WeakKeyDictionary[Run, asyncio.Lock] = WeakKeyDictionary()


class Concern(msgspec.Struct, frozen=True):
    """Why a call needs approval. The reason goes round the stream's processors, so it quotes no argument."""

    reason: str
    scope: str
    """What an approval for the session covers, in words."""
    key: tuple[str, ...]
    """The same, to compare by."""
    path: str | None = None
    """For a file tool: the path, with its links followed."""
    rule: str = ""
    """The narrowest entry of `allowed_tools` that would allow it, if that is not the tool's name."""


class Policy(Protocol):
    can_use_tool: CanUseTool | None

    def judge(self, call: ToolCall, cwd: Path) -> Concern | None: ...


class PermissionCheck:
    """One call before its policies, of which the run's own comes first and the root's last."""

    def __init__(self, ctx: RunContext[Any], call: ToolCall, policies: Sequence[Policy]) -> None:
        self._ctx = ctx
        self._run = run = run_of(ctx)
        self._call = call
        self._policies = policies
        part = ToolCallPart(call.tool.name, call.args, call.tool_call_id)
        self._open = run.journal.call(call.tool_call_id) or OpenCall(part, started=False)

    async def settle(self, metadata: dict[str, Any] | None = None) -> None:
        """Returns if the call may run."""
        run = self._run
        if self._open.approval:
            await self._take_approval()
        elif concerns := await self._concerns():
            # A callback gets one question at a time. Stored questions are all asked at once.
            one_by_one = _callbacks(concerns) or not run.waits_for("approval")
            async with turn_to_ask(run) if one_by_one else nullcontext():
                # While it waited for its turn, an answer for the session or a new mode may have come.
                if concerns := await self._concerns() if one_by_one else concerns:
                    await self._ask(concerns, metadata)

    async def _concerns(self) -> dict[Policy, Concern]:
        call, allowed = self._call, self._run.journal.allowed

        def apply_rules() -> list[Concern | None]:
            return [policy.judge(call, self._ctx.conversation.cwd) for policy in self._policies]

        async def judge() -> list[Concern | None]:
            # Judging a built-in reads the disk or parses. A durable workflow may not start threads.
            slow = call.tool.name in BUILTINS and not self._ctx.in_durable_context
            return await in_thread(apply_rules) if slow else apply_rules()

        try:
            concerns = await self._run.effects.judge(self._ctx, call, judge)
        except ToolDenied:
            self._refuse(Concern("Rules or the mode forbid it.", "", ()), "denied-by-rules")
            raise
        return {
            policy: concern
            for policy, concern in zip(self._policies, concerns, strict=True)
            if concern
            and (_key(concern) not in allowed or call.approved is False)
            and (policy.can_use_tool or policy is self._policies[-1])  # Or else it is left to the parent.
        }

    def _question(self, concern: Concern, answerer: Answerer, metadata: dict[str, Any] | None) -> Question:
        """Staff approve one call at a time. An approval for the session would also go into its forks."""
        call = self._call
        if answerer == "staff":
            concern = msgspec.structs.replace(concern, scope="", key=())
        return Question(
            questions.request_id(self._run, self._open),
            "approval",
            call.tool_call_id,
            call.tool.name,
            to_plain(call.args),
            answerer,
            concern.reason,
            concern.path,
            concern.scope,
            [_key(concern)] if concern.key and call.approved is not False else [],
            to_plain(metadata),
        )

    def _refuse(self, concern: Concern, outcome: PermissionOutcome) -> None:
        """Viewers see a refusal as a request that is settled at once."""
        run, open = self._run, self._open
        if open.asking:
            return questions.conclude(run, open, outcome)
        question = self._question(concern, "callback", None)
        run.stream.record(questions.announcement(open, question))
        return run.stream.record(PermissionCompleted(question.request_id, question.tool_call_id, outcome))

    def _answerer(self, concerns: dict[Policy, Concern]) -> Answerer | None:
        """None if there is nobody to ask."""
        run, tool = self._run, self._call.tool
        if _callbacks(concerns):
            return "callback"
        if not run.waits_for("approval"):
            return "callback" if run.effects.durable else None  # The engine waits for a message.
        if isinstance(tool, BuiltinTool):
            return run.root.config.builtin_approver
        return "staff" if tool.requires_approval == "staff" else "user"

    async def _ask(self, concerns: dict[Policy, Concern], metadata: dict[str, Any] | None) -> None:
        run, open, concern = self._run, self._open, [*concerns.values()][-1]
        if not (answerer := self._answerer(concerns)):
            raise self._nobody_to_ask(concern)
        question, masker = self._question(concern, answerer, metadata), Masker.of(run)
        # A callback reads the real arguments, and a person what redaction has left of them.
        if not (_callbacks(concerns) or is_legible(question, masker.value(question.args), masker.text)):
            self._refuse(concern, "denied-by-rules")
            raise ToolDenied(ILLEGIBLE)
        draft, cwd = await self._draft(must_succeed=answerer != "callback"), run.conversation.cwd
        change = await in_thread(draft.change, cwd, Cutter(self._ctx)) if draft else None
        await questions.ask(run, open, question, self._path_behind_link(concern), change)
        if answerer == "callback":
            if draft and run.conversation.hides_text:
                change = await in_thread(draft.change, cwd)
            context = permission_context(run, question, change)
            decision = await run.effects.ask(
                self._ctx,
                question,
                lambda: consult_all(_callbacks(concerns), self._call, context, run.conversation),
            )
            if decision is None:
                raise self._nobody_to_ask(concern)
            run.conversation.add(as_answer(question.request_id, decision))
        answer = await questions.answer_to(run, open)
        questions.raise_if_denied(run, open)
        # The arguments, the mode or the disk may have changed while the user thought.
        now = await self._take_approval()
        if answer.for_session and answerer != "staff":
            run.conversation.add(
                Allowed([_key(each) for each in now.values() if each.scope == concern.scope])
            )
        questions.conclude(run, open)

    async def _draft(self, *, must_succeed: bool) -> Revision | None:
        """What Write or Edit would do, if that may be shown. Nobody is asked about a call that fails."""
        call = self._call
        if call.tool not in (WRITE, EDIT) or self._ctx.in_durable_context:
            return None
        reading = await in_thread(self._reading)
        try:
            draft = await propose(self._ctx, call)
        except (ModelRetry, ToolError):
            if must_succeed and reading == "free":  # Otherwise the error would tell what the file holds.
                raise
            return None
        return draft if draft.missing or reading == "free" or (draft.seen and reading == "asks") else None

    def _reading(self) -> Literal["free", "asks", "denied"]:
        """How the policies would take a Read of the file that the call changes."""
        read = ToolCall(READ, self._call.tool_call_id, {"file_path": EDIT.subject(self._call.args)})
        try:
            concerns = [policy.judge(read, self._ctx.conversation.cwd) for policy in self._policies]
        except ToolError:
            return "denied"
        return "asks" if any(concerns) else "free"

    async def _take_approval(self) -> dict[Policy, Concern]:
        """Rules that deny still apply to what was approved."""
        approval = self._open.approval or Answer("")
        self._call.args = to_plain(approval.args)
        self._ctx.tool_call_approved, self._ctx.tool_call_metadata = True, approval.metadata
        return await self._concerns()

    def _nobody_to_ask(self, concern: Concern) -> ToolDenied:
        self._refuse(concern, "denied-user-not-available")
        return ToolDenied(
            f"This call needs approval, and there is nobody to ask. {concern.reason} "
            f"The user can allow it by adding {concern.rule or self._call.tool.name} to allowed_tools."
        )

    def _path_behind_link(self, concern: Concern) -> str | None:
        if not (concern.path and (tool := BUILTINS.get(self._call.tool.name))):
            return None
        written = os.path.abspath(as_written(self._ctx.conversation.cwd, tool.subject(self._call.args)))
        return None if written == concern.path else concern.path


def turn_to_ask(run: Run) -> asyncio.Lock:
    return _turns_to_ask.setdefault(run.root, asyncio.Lock())


def permission_context(
    run: Run, question: Question, change: FileChange | None = None
) -> ToolPermissionContext:
    return ToolPermissionContext(
        question.request_id,
        question.tool_call_id,
        run.id if run.parent else None,
        run.root.conversation.id,
        question.reason,
        question.path,
        question.scope,
        run.ctx.user,
        run.ctx.deps,
        change,
    )


def _key(concern: Concern) -> str:
    return " ".join(concern.key)


def _callbacks(concerns: dict[Policy, Concern]) -> list[CanUseTool]:
    offered = [policy.can_use_tool for policy in concerns if policy.can_use_tool]
    return [each for index, each in enumerate(offered) if each not in offered[:index]]
