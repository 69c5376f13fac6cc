"""Judges each tool call, and asks when rules and mode leave it open."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import msgspec

from ...core.capability import AbstractCapability, AnyCapability
from ...core.context import RunContext
from ...core.conversation import Conversation
from ...core.schema import to_json
from ...core.tasks import in_thread
from ...core.tool import Tool, ToolCall
from ...exceptions import ToolDenied, UserError
from ...messages import ModelResponse, PermissionCompleted, PermissionRequested, ToolReturnPart
from ...messages.lifecycle import PermissionOutcome
from ...tools import BUILTINS, COME_WITH_BASH
from ...tools.builtin import BuiltinTool, FileGuard
from ...tools.paths import as_written, has_secret_name, is_secret, locate
from .decisions import (
    CanUseTool,
    PermissionResult,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
    consult,
)
from .rules import Rules, starts_processes

PermissionMode: TypeAlias = Literal["default", "acceptEdits", "plan", "bypassPermissions"]


class Question(msgspec.Struct, frozen=True):
    """Why a call needs approval. The reason goes round the stream's processors, so it quotes no argument."""

    reason: str
    scope: str
    """What an approval for the session covers, in words."""
    key: tuple[str, ...]
    """The same, to compare by."""
    path: str | None = None


class Approvals:
    """What was approved for the session."""

    def __init__(self, conversation: Conversation) -> None:
        self.session_id = conversation.id
        self.keys: set[tuple[str, ...]] = set()
        self.asking = asyncio.Lock()


class Permissions(FileGuard):
    """Every run has one, built from its options, as its innermost capability."""

    def __init__(
        self,
        *,
        allowed_tools: Sequence[str] = (),
        disallowed_tools: Sequence[str] = (),
        can_use_tool: CanUseTool | None = None,
        mode: PermissionMode = "default",
        add_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        if can_use_tool is not None and not callable(can_use_tool):
            raise UserError("can_use_tool must be a function of (tool_name, input, context)")
        self._allowed = Rules(allowed_tools, "allowed_tools")
        self._denied = Rules(disallowed_tools, "disallowed_tools")
        self._add_dirs = [add_dirs] if isinstance(add_dirs, str | os.PathLike) else list(add_dirs)
        self.can_use_tool = can_use_tool
        self.mode = mode

    @property
    def mode(self) -> PermissionMode:
        """It may be changed at any time, and applies from the next call."""
        return self._mode

    @mode.setter
    def mode(self, mode: PermissionMode) -> None:
        if mode not in get_args(PermissionMode):
            raise UserError(f"Unknown permission mode {mode!r}. Use: {', '.join(get_args(PermissionMode))}.")
        self._mode = mode

    async def for_run(self, ctx: RunContext[Any]) -> AnyCapability:
        parent = ctx.run.parent
        return AbstractCapability() if parent and self in parent.tool_guards else self

    def offers(self, tool: Tool) -> bool:
        if not isinstance(tool, BuiltinTool):
            return not self._denied.names(tool.name)
        names = (tool.name, "Bash") if tool.name in COME_WITH_BASH else (tool.name,)
        # A rule that says `bash` must not quietly do nothing.
        return not any(self._denied.names(name) or self._denied.names(name.lower()) for name in names)

    def hidden_files(self, tool_name: str, cwd: Path) -> Callable[[str], bool] | None:
        return self._denied.path_denier(tool_name, cwd)

    async def wrap_tool_call(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCall,
        handler: Callable[[ToolCall], Awaitable[ToolReturnPart]],
    ) -> ToolReturnPart:
        tool = call.tool
        free = not tool.requires_approval and call.approved is not False and tool.name not in BUILTINS
        if not free or self._denied.names(tool.name):
            # A sub-agent's call meets several policies. The last speaks for all, when every hook is done.
            policies = [guard for guard in ctx.run.tool_guards if isinstance(guard, Permissions)]
            if self is policies[-1] or not self.offers(tool):
                await Case(ctx, call, policies).settle()
        return await handler(call)

    def judge(self, call: ToolCall, cwd: Path) -> Question | None:
        """None if the call may run as it is. Raises `ToolDenied` if it may not run at all."""
        tool = call.tool
        if not self.offers(tool):
            raise ToolDenied(f"The tool {tool.name} is not allowed here.")
        question, preapproved = self._examine(call, cwd)
        changes = tool.access in ("edit", "run", "stop") if isinstance(tool, BuiltinTool) else question
        if changes and self.mode == "plan":
            raise ToolDenied(
                "This is plan mode, in which nothing may be changed. Describe what you would do."
            )
        if call.approved is False:
            return question or Question("A hook asks for approval.", "only this call", ())
        if call.approved or preapproved or self.mode == "bypassPermissions" or self._allowed.names(tool.name):
            return None
        return question

    def _examine(self, call: ToolCall, cwd: Path) -> tuple[Question | None, bool]:
        """What there is to ask, and whether a rule answers it. Rules hold for any tool of a built-in name."""
        tool = call.tool
        builtin = BUILTINS.get(tool.name)
        question, preapproved = None, False
        if builtin and builtin.access == "run":
            script = builtin.subject(call.args)
            if refusal := self._denied.refuse_script(script):
                raise ToolDenied(refusal)
            question = Question("It runs a command.", "this command", ("run", script))
            preapproved = self._allowed.allow_script(script)
        elif builtin and builtin.access in ("list", "read", "edit"):
            question, preapproved = self._examine_path(builtin, builtin.subject(call.args), cwd)
        if tool is builtin:
            return question, preapproved
        own = Question("The tool needs approval.", f"every call to {tool.name}", ("tool", tool.name))
        return own if tool.requires_approval else None, preapproved

    def _examine_path(self, tool: BuiltinTool, subject: str, cwd: Path) -> tuple[Question | None, bool]:
        path = locate(cwd, subject)
        spellings = [path.as_posix(), Path(os.path.abspath(as_written(cwd, subject))).as_posix()]
        if (denied := self._denied.path_denier(tool.name, cwd)) and any(map(denied, spellings)):
            raise ToolDenied("A rule forbids this path.")
        roots = [locate(cwd, os.fspath(folder)) for folder in ("", *self._add_dirs)]
        root = next((root for root in roots if path.is_relative_to(root)), None)
        editing = tool.access == "edit"
        sensitive = ""
        # A search of a folder skips the secrets in it.
        if not os.path.isdir(path) and (has_secret_name(spellings[1]) or is_secret(path)):
            sensitive = "The file may hold secrets."
        elif editing and any(starts_processes(each.removeprefix(str(root))) for each in spellings):
            sensitive = "Other programs run what this file says."
        preapproved = self._allowed.allow_path(tool.name, path, cwd, bool(sensitive))
        if sensitive or not root:
            scope = f"{'changing' if editing else 'reading'} this path"
            reason = sensitive or "The path is outside the working folders."
            return Question(reason, scope, (tool.access, str(path)), str(path)), preapproved
        if not editing:
            return None, True
        question = Question(
            "It changes a file.", "changing files in the working folders", ("edit",), str(path)
        )
        return question, preapproved or self.mode == "acceptEdits"


class Case:
    """One call before its policies, of which the run's own comes first and the root's last."""

    def __init__(self, ctx: RunContext[Any], call: ToolCall, policies: list[Permissions]) -> None:
        self._ctx = ctx
        self._call = call
        self._policies = policies
        self._approvals = ctx.conversation.state(Approvals)
        self._request_id = ""
        self._outcome: PermissionOutcome = "cancelled"

    async def settle(self) -> None:
        """Returns if the call may run."""
        try:
            if not await self._open_questions():
                return
            async with self._approvals.asking:
                # While it waited for its turn, an answer for the session or a new mode may have come.
                if questions := await self._open_questions():
                    await self._ask(questions)
        finally:
            if self._request_id:
                event = PermissionCompleted(self._request_id, self._call.tool_call_id, self._outcome)
                self._ctx.run.record(event)

    async def _open_questions(self) -> dict[Permissions, Question]:
        call, approved = self._call, self._approvals.keys

        def judge() -> dict[Permissions, Question]:
            return {p: q for p in self._policies if (q := p.judge(call, self._ctx.conversation.cwd))}

        try:
            # Judging a built-in reads the disk or parses. A durable workflow may not start threads.
            slow = call.tool.name in BUILTINS and not self._ctx.in_durable_context
            questions = await in_thread(judge) if slow else judge()
        except ToolDenied:
            self._announce("Rules or the mode forbid it.")
            self._outcome = "denied-by-rules"
            raise
        return {
            policy: question
            for policy, question in questions.items()
            if (question.key not in approved or call.approved is False)
            and (policy.can_use_tool or policy is self._policies[-1])  # Or else it is left to the parent.
        }

    def _announce(self, reason: str, scope: str = "") -> None:
        if not self._request_id:
            call, run = self._call, self._ctx.run
            self._request_id = run.effects.new_id()
            changed = None if call.args == self._original_args() else to_json(call.args).decode()
            run.record(
                PermissionRequested(
                    self._request_id, call.tool_call_id, call.tool.name, reason, changed, scope
                )
            )

    def _original_args(self) -> dict[str, Any] | None:
        response = next(
            (each for each in reversed(self._ctx.messages) if isinstance(each, ModelResponse)), None
        )
        parts = response.tool_calls if response else ()
        return next(
            (each.args_as_dict() for each in parts if each.tool_call_id == self._call.tool_call_id), None
        )

    async def _ask(self, questions: dict[Permissions, Question]) -> None:
        ctx, call = self._ctx, self._call
        question = [*questions.values()][-1]
        offered = [policy.can_use_tool for policy in questions if policy.can_use_tool]
        callbacks = [each for index, each in enumerate(offered) if each not in offered[:index]]
        self._announce(question.reason, question.scope)
        context = ToolPermissionContext(
            self._request_id,
            call.tool_call_id,
            ctx.run.id if ctx.run.parent else None,
            self._approvals.session_id,
            question.reason,
            question.path,
            question.scope,
        )
        decision = await ctx.run.effects.ask(ctx, call, lambda: _consult_all(callbacks, call, context))
        if decision is None:
            self._outcome = "denied-user-not-available"
            raise ToolDenied(
                f"This call needs approval, and there is nobody to ask. {question.reason} "
                f"The user can allow it by adding {call.tool.name} to allowed_tools."
            )
        if isinstance(decision, PermissionResultDeny):
            self._outcome = "denied-interactively-by-user"
            if decision.interrupt:
                ctx.cancel()
            raise ToolDenied(decision.message or "The user denied this call.")
        if decision.updated_input is not None:
            call.args = decision.updated_input
        # The arguments, the mode or the disk may have changed while the user thought.
        now = await self._open_questions()
        if decision.for_session:
            self._approvals.keys.update(each.key for each in now.values() if each.scope == question.scope)
        self._outcome = "approved-for-session" if decision.for_session else "approved"


async def _consult_all(
    callbacks: list[CanUseTool], call: ToolCall, context: ToolPermissionContext
) -> PermissionResult | None:
    """All must agree. Each sees the arguments as the one before left them."""
    updated, for_session = None, True
    for callback in callbacks:
        shown = call if updated is None else msgspec.structs.replace(call, args=updated)
        decision = await consult(callback, shown, context)
        if isinstance(decision, PermissionResultDeny):
            return decision
        updated = updated if decision.updated_input is None else decision.updated_input
        for_session &= bool(decision.for_session)
    return PermissionResultAllow(updated, for_session) if callbacks else None
