"""Judges each tool call by the rules and the mode."""

from __future__ import annotations

import copy
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from msgspec.structs import replace

from ...core.capability import AbstractCapability, AnyCapability
from ...core.context import RunContext
from ...core.run import Run, run_of
from ...core.tasks import in_thread
from ...core.tool import Tool, ToolCall
from ...exceptions import ApprovalRequired, ToolDenied, UserError
from ...messages import ToolReturnPart
from ...tools import BUILTINS, COME_WITH_BASH
from ...tools.bash import leaves_sandbox
from ...tools.builtin import BuiltinTool, FileGuard
from ...tools.edit import EDIT, WRITE
from ...tools.paths import locate
from ...tools.process import Launch
from .asking import Concern, PermissionCheck
from .decisions import CanUseTool
from .risks import Risk, Risks
from .rules import UNSANDBOXED, Rules, rule_for_path, rule_for_script
from .sandbox import Limits, Sandbox
from .sandbox.folders import chosen_folders

if TYPE_CHECKING:
    from .sandbox.jail import Jails

PermissionMode: TypeAlias = Literal["default", "acceptEdits", "plan", "bypassPermissions"]

_REASONS: dict[Risk, str] = {
    "secret": "The file may hold secrets.",
    "run by programs": "Other programs run what this file says.",
    "outside": "The path is outside the working folders.",
}


# Denying one of these is no mistake, even where it is not offered. The last three are other SDKs'.
_USUAL_TOOLS = {*BUILTINS, *map(str.lower, BUILTINS), UNSANDBOXED, "Agent", "AskUser", "Skill"}
_USUAL_TOOLS |= {"WebFetch", "WebSearch", "TodoWrite"}


def _names_within(tools: Collection[Tool], seen: set[object]) -> set[str]:
    """With those of the agents among them, whose calls the rules cover too."""
    names = {tool.name for tool in tools}
    for agent in {tool.agent for tool in tools if tool.agent} - seen:
        seen.add(agent)
        names |= _names_within(agent.config.all_tools(agent.config.capabilities).values(), seen)
    return names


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
        sandbox: Sandbox | Mapping[str, Any] | bool | None = None,
    ) -> None:
        if can_use_tool is not None and not callable(can_use_tool):
            raise UserError("can_use_tool must be a function of (tool_name, input, context)")
        self._set_rules(allowed_tools, disallowed_tools)
        self._given_denials = self._denied  # A resumed session's may be about tools that it no longer has.
        self._add_dirs = [add_dirs] if isinstance(add_dirs, str | os.PathLike) else list(add_dirs)
        self.can_use_tool = can_use_tool
        self.mode = mode
        self.sandbox = Sandbox.of(sandbox)

    @property
    def mode(self) -> PermissionMode:
        """It may be changed at any time, and applies from the next call."""
        return self._mode

    @mode.setter
    def mode(self, mode: PermissionMode) -> None:
        if mode not in get_args(PermissionMode):
            raise UserError(f"Unknown permission mode {mode!r}. Use: {', '.join(get_args(PermissionMode))}.")
        self._mode = mode

    def with_rules(self, allowed: Sequence[str], denied: Sequence[str], mode: PermissionMode) -> Permissions:
        changed = copy.copy(self)
        changed._set_rules(allowed, denied)
        changed.mode = mode
        return changed

    def allow(self, rules: Sequence[str]) -> None:
        """More `allowed_tools`, from the next call on."""
        self._set_rules([*self.allowed_tools, *rules], self.disallowed_tools)

    def _set_rules(self, allowed: Sequence[str], denied: Sequence[str]) -> None:
        self._allowed, self._denied = Rules(allowed, "allowed_tools"), Rules(denied, "disallowed_tools")
        self.allowed_tools = [allowed] if isinstance(allowed, str) else list(allowed)
        self.disallowed_tools = [denied] if isinstance(denied, str) else list(denied)

    async def for_run(self, ctx: RunContext[Any]) -> AnyCapability:
        parent = run_of(ctx).parent
        return AbstractCapability() if parent and self in parent.tool_guards else self

    def overrides(self, method: str) -> bool:
        return super().overrides(method) and (
            method not in ("wrap_run", "offers") or bool(self.disallowed_tools)
        )

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[Any]]) -> Any:
        self._given_denials.check_names(_USUAL_TOOLS | _names_within(run_of(ctx).tools.values(), set()))
        return await handler()

    def offers(self, tool: Tool) -> bool:
        if not isinstance(tool, BuiltinTool):
            return not self._denied.names(tool.name)
        names = (tool.name, "Bash") if tool.name in COME_WITH_BASH else (tool.name,)
        # A rule that says `bash` must not quietly do nothing.
        return not any(self._denied.names(name) or self._denied.names(name.lower()) for name in names)

    def hidden_files(self, tool_name: str, cwd: Path) -> Callable[[str], bool] | None:
        return self._denied.path_denier(tool_name, cwd)

    async def confine(self, ctx: RunContext[Any], launch: Launch) -> Launch:
        """A sub-agent has the sandbox of its outermost parent that has one, with the rules of them all."""
        policies = tuple(each for each in policies_of(run_of(ctx)) if each.sandbox or each.disallowed_tools)
        if self not in [each for each in policies if each.sandbox][-1:]:
            return launch
        jail = await _jails(ctx).get(policies, lambda: self._limits(policies, ctx.conversation.cwd))
        return await in_thread(jail.confine, launch)

    def _limits(self, policies: Sequence[Permissions], cwd: Path) -> Limits:
        assert self.sandbox
        denied = Rules([rule for each in policies for rule in each.disallowed_tools], "disallowed_tools")
        return Limits(
            replace(self.sandbox, network=all(each.sandbox.network for each in policies if each.sandbox)),
            cwd,
            [cwd, *self._added_folders(cwd)],
            denied.names("Write") and denied.names("Edit"),
            denied.path_denier("Read", cwd),
            denied.path_denier("Edit", cwd),
            denied.places(cwd),
            lambda tool_name, path, risks: self._allowed.allow_path(tool_name, path, cwd, risks),
        )

    async def wrap_tool_call(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCall,
        handler: Callable[[ToolCall], Awaitable[ToolReturnPart]],
    ) -> ToolReturnPart:
        tool = call.tool
        free = not tool.requires_approval and call.approved is not False and tool.name not in BUILTINS
        if (not free or ctx.tool_call_approved or self._denied.names(tool.name)) and (
            policies := self._speaking_for(ctx, tool)
        ):
            await PermissionCheck(ctx, call, policies).settle()
        try:
            if (
                self.sandbox
                and not ctx.in_durable_context
                and (tool in (WRITE, EDIT) or leaves_sandbox(call))
            ):
                async with _jails(ctx).approving():
                    return await handler(call)
            return await handler(call)
        except ApprovalRequired as required:
            if ctx.tool_call_approved or not (policies := self._speaking_for(ctx, tool)):
                raise
            metadata = required.metadata
        guarded = replace(call, tool=copy.copy(tool))
        guarded.tool.requires_approval = tool.requires_approval or True
        await PermissionCheck(ctx, guarded, policies).settle(metadata)
        call.args, ctx.tool_call_approved = guarded.args, True
        return await handler(call)

    def _speaking_for(self, ctx: RunContext[Any], tool: Tool) -> list[Permissions]:
        """A sub-agent's call meets several policies. The last speaks for all, when every hook is done."""
        policies = policies_of(run_of(ctx))
        return policies if self is policies[-1] or not self.offers(tool) else []

    def judge(self, call: ToolCall, cwd: Path) -> Concern | None:
        """None if the call may run as it is. Raises `ToolDenied` if it may not run at all."""
        tool = call.tool
        if not self.offers(tool):
            raise ToolDenied(f"The tool {tool.name} is not allowed here.")
        concern, preapproved = self._examine(call, cwd)
        changes = tool.access in ("edit", "run", "stop") if isinstance(tool, BuiltinTool) else concern
        if changes and self.mode == "plan":
            raise ToolDenied(
                "This is plan mode, in which nothing may be changed. Describe what you would do."
            )
        if call.approved is False:
            return concern or Concern("A hook asks for approval.", "only this call", ())
        bypassed = self.mode == "bypassPermissions" and not (self.sandbox and leaves_sandbox(call))
        if call.approved or preapproved or bypassed:
            return None
        return concern

    def _examine(self, call: ToolCall, cwd: Path) -> tuple[Concern | None, bool]:
        """What there is to ask, and whether a rule answers it. Rules hold for any tool of a built-in name."""
        tool = call.tool
        builtin = BUILTINS.get(tool.name)
        named = self._allowed.names(tool.name)
        concern, preapproved = None, named
        if builtin and builtin.access == "run":
            concern, preapproved = self._examine_command(call, builtin.subject(call.args), cwd)
        elif builtin and builtin.access in ("list", "read", "edit"):
            concern, preapproved = self._examine_path(builtin, builtin.subject(call.args), cwd)
        if isinstance(tool, BuiltinTool):
            return concern, preapproved
        own = Concern("The tool needs approval.", f"every call to {tool.name}", ("tool", tool.name))
        return own if tool.requires_approval else None, preapproved or named

    def _examine_command(self, call: ToolCall, script: str, cwd: Path) -> tuple[Concern, bool]:
        confined = bool(self.sandbox) and isinstance(call.tool, BuiltinTool) and not leaves_sandbox(call)
        if refusal := self._denied.refuse_script(script, ["Bash"] if confined else ["Bash", UNSANDBOXED]):
            raise ToolDenied(refusal)
        if confined:
            return Concern("It runs a command in the sandbox.", "only this call", ()), True
        # A sandboxed command can change what `pytest` runs, so `Bash(pytest *)` must not let that out.
        names = [UNSANDBOXED] if self.sandbox else ["Bash", UNSANDBOXED]
        reason = "It runs a command outside the sandbox." if self.sandbox else "It runs a command."
        concern = Concern(
            reason,
            "this command",
            ("run outside" if self.sandbox else "run", script),
            rule=rule_for_script(names[0], script),
        )
        return concern, self._allowed.allow_script(script, self._risks("Edit", cwd), names)

    def _examine_path(self, tool: BuiltinTool, subject: str, cwd: Path) -> tuple[Concern | None, bool]:
        path, editing = locate(cwd, subject), tool.access == "edit"
        risks = self._risks(tool.name, cwd).of(subject, searched=True)
        if "denied" in risks:
            raise ToolDenied("A rule forbids this path.")
        if not editing:
            risks.discard("run by programs")
        preapproved = self._allowed.allow_path(tool.name, path, cwd, risks) or (
            self._allowed.names(tool.name) and risks <= {"outside"}
        )
        rule = rule_for_path(tool.name, path, cwd)
        if risks:
            scope = f"{'changing' if editing else 'reading'} this path"
            reason = next(reason for risk, reason in _REASONS.items() if risk in risks)
            return Concern(reason, scope, (tool.access, str(path)), str(path), rule), preapproved
        if not editing:
            return None, preapproved
        scope = "changing files in the working folders"
        concern = Concern("It changes a file.", scope, ("edit",), str(path), rule)
        return concern, preapproved or self.mode == "acceptEdits"

    def _risks(self, tool_name: str, cwd: Path) -> Risks:
        folders = self._added_folders(cwd) if self.sandbox else self._add_dirs
        return Risks(cwd, folders, self._denied.path_denier(tool_name, cwd))

    def _added_folders(self, cwd: Path) -> list[Path]:
        return chosen_folders(cwd, self._add_dirs, [cwd, *chosen_folders(cwd, self._add_dirs, [cwd])])


def split_policy(capabilities: Sequence[AnyCapability]) -> tuple[list[AnyCapability], Permissions]:
    """An assembled list ends with its one policy."""
    *others, policy = capabilities
    assert isinstance(policy, Permissions)
    return others, policy


def policies_of(run: Run) -> list[Permissions]:
    return [guard for guard in run.tool_guards if isinstance(guard, Permissions)]


def _jails(ctx: RunContext[Any]) -> Jails:
    from .sandbox.jail import Jails

    return ctx.conversation.state(Jails)
