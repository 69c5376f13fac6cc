"""Keeps a session that is resumed within the access that it had."""

from __future__ import annotations

import copy
from typing import get_args

from msgspec.structs import asdict, replace

from ..capabilities import AuditLog, Compaction
from ..capabilities.permissions import PermissionMode, Permissions, Sandbox
from ..capabilities.permissions.policy import split_policy
from ..capabilities.processors import processor_name
from ..capabilities.subagents import TOOL_NAME as AGENT_TOOL
from ..capabilities.subagents import Subagents
from ..core.capability import tool_guards, using
from ..core.config import RunConfig
from ..core.store import Access, SessionInfo, Store
from ..exceptions import UserError
from ..messages.payloads import SessionToolsUpdatedData
from ..sessions.stored import read_page
from ..tools import BUILTINS
from ..tools.builtin import BuiltinTool
from .assemble import assemble, named_tools, tools_under
from .options import AgentOptions, overlay

_NARROWEST_FIRST: list[PermissionMode] = ["plan", "default", "acceptEdits", "bypassPermissions"]


def access_of(config: RunConfig, adopted: bool = False) -> Access:
    others, policy = split_policy(config.capabilities)
    guards = {
        "redaction": using(others, "mask"),
        "guards on tool calls": [each for each in tool_guards(others) if not each.only_watches],
        "guards on what the model is sent": [
            each
            for each in using(others, "wrap_model_request") + using(others, "before_prompt")
            if not (each.only_watches or isinstance(each, Compaction))
        ],
        "stream processors": [*filter(processor_name, others)],
        "an audit log": [each for each in others if isinstance(each, AuditLog)],
    }
    return Access(
        [tool.name for tool in config.tools if isinstance(tool, BuiltinTool)]
        + [AGENT_TOOL for each in others if isinstance(each, Subagents)],
        policy.disallowed_tools,
        policy.allowed_tools,
        policy.mode,
        [kind for kind, present in guards.items() if present],
        adopted,
        asdict(policy.sandbox) if policy.sandbox else None,
    )


async def within_access(
    store: Store, info: SessionInfo, options: AgentOptions, host: str | None
) -> tuple[RunConfig, bool]:
    """The configuration to resume with, and whether the session comes from somewhere other than `host`.

    A program that resumes a session may widen it by saying so. A server resumes unasked, so it never does.
    """
    had = info.access or await _access_in_format_1(store, info)
    own = bool(host and info.host == host and not had.adopted)
    if own and info.status == "idle":
        # Between prompts, the operator's current settings are the rule.
        return _in_its_sandbox(assemble(options), had, options, strict=False), False
    says_which_tools = not host and (options.builtin_tools is not None or named_tools(options))
    if not (BUILTINS.keys() & had.builtin_tools or says_which_tools or own):
        options = overlay(options, {"builtin_tools": False})
    if not (AGENT_TOOL in had.builtin_tools or says_which_tools or own or options.agents):
        options = overlay(options, {"agents": {}})
    config = assemble(options)
    if not says_which_tools:
        kept = [t for t in config.tools if not isinstance(t, BuiltinTool) or t.name in had.builtin_tools]
        config = replace(config, tools=kept)
    lost = [kind for kind in had.guards if kind not in access_of(config).guards]
    if lost and not own and options.capabilities != []:
        raise UserError(
            f"The session had {' and '.join(lost)}, which it would now lack. Resume it with the same agent "
            "or capabilities, or give capabilities=[] to go on without."
        )
    others, policy = split_policy(config.capabilities)
    config.capabilities = [*others, _narrowed(policy, had, options, strict=bool(host))]
    config = _in_its_sandbox(config, had, options, strict=bool(host))
    return config, bool(host and not own and info.access and not info.host) or had.adopted


def _in_its_sandbox(config: RunConfig, had: Access, options: AgentOptions, *, strict: bool) -> RunConfig:
    others, policy = split_policy(config.capabilities)
    earlier, now = Sandbox.of(had.sandbox), policy.sandbox
    if not earlier or (not strict and (now or options.sandbox is False)):
        return config
    now, policy = now or earlier, copy.copy(policy)
    readable = [folder for folder in earlier.readable if folder in now.readable]
    policy.sandbox = Sandbox(earlier.network and now.network, readable)
    return replace(
        config, capabilities=[*others, policy], tools=tools_under(policy, config.tools, config.cwd)
    )


def _narrowed(policy: Permissions, had: Access, options: AgentOptions, *, strict: bool) -> Permissions:
    mode, allowed = policy.mode, policy.allowed_tools
    if strict and had.permission_mode in get_args(PermissionMode):
        mode = next(each for each in _NARROWEST_FIRST if each in (mode, had.permission_mode))
        allowed = [rule for rule in allowed if rule in had.allowed_tools]
    elif had.permission_mode == "plan" and mode == "default" and not options.permission_mode:
        mode = "plan"
    lifted = options.disallowed_tools == [] and not strict
    denied = dict.fromkeys([*policy.disallowed_tools, *(() if lifted else had.disallowed_tools)])
    return policy.with_rules(allowed, list(denied), mode)


async def _access_in_format_1(store: Store, info: SessionInfo) -> Access:
    """That format kept no rules, but its first events say which tools the session had."""
    for event in await read_page(store, info, 0):
        if isinstance(event.data, SessionToolsUpdatedData):
            return Access([name for name in event.data.tools if name in (*BUILTINS, AGENT_TOOL)])
    return Access(list(BUILTINS))
