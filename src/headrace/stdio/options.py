"""What the client asks for, as `AgentOptions`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec.structs import replace

from ..capabilities import HookResult, Hooks, PreToolUseInput
from ..capabilities.project_instructions import ProjectInstructions, instructions_in
from ..capabilities.skills import DEFAULT_DIRECTORY
from ..capabilities.subagents import GENERAL_PURPOSE, AgentDefinition
from ..core.capability import AbstractCapability, AnyCapability
from ..core.context import RunContext
from ..core.model import Model
from ..core.run import run_of
from ..core.store import Store
from ..exceptions import UserError
from ..faces.assemble import SYSTEM_PROMPT, cwd_of
from ..faces.opening import earlier_session
from ..faces.options import AgentOptions, overlay
from ..tools import BUILTINS
from .names import mode_named, model_named, tools_named
from .setup import Setup, cannot_honour, ignore

_CACHE_BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
_BEGUN_BY_AN_SDK = {"transport": "stdio"}
_ADDED = ("instructions", "allowed_tools", "disallowed_tools", "add_dirs", "capabilities")


class _Agent(msgspec.Struct, rename="camel"):
    description: str
    prompt: str
    tools: list[str] | None = None
    disallowed_tools: list[str] | None = None
    model: str | None = None


class _SharedBudget(AbstractCapability[Any]):
    """The SDKs' budget is for all prompts together, so each run gets what is left of it."""

    def __init__(self, dollars: float) -> None:
        self._left = dollars

    async def for_run(self, ctx: RunContext[Any]) -> AnyCapability:
        run = run_of(ctx)
        run.config = replace(run.config, limits=replace(run.config.limits, cost_limit=self._left))
        return self

    async def after_run(self, ctx: RunContext[Any]) -> None:
        self._left -= ctx.usage.cost() or 0


class _NoHooks(AbstractCapability[Any]):
    """Stands where a resumed session had hooks, to say that the program now has none."""

    def overrides(self, method: str) -> bool:
        return method in ("wrap_tool_call", "before_prompt")


def options_for(setup: Setup, base: AgentOptions, capabilities: list[AnyCapability]) -> AgentOptions:
    """`setup` has been through `with_settings`."""
    default = base.model or os.environ.get("HEADRACE_MODEL", "").strip() or None
    model = model_named(setup.model, default)
    agents = {name: _agent(name, given, model) for name, given in setup.agents.items()}
    prompt = setup.system_prompt
    if isinstance(prompt, list):
        prompt = "\n\n".join(part for part in prompt if part != _CACHE_BOUNDARY)
    if setup.agent:
        if not (main := agents.get(setup.agent)):
            raise UserError(f"There is no agent {setup.agent!r}. Define it in the SDK's `agents` option.")
        if main.tools is not None:
            raise cannot_honour(
                f"the tools of the main agent {setup.agent!r}", "Use the SDK's `tools` option."
            )
        model, prompt = main.model or model, main.prompt
    fallback = model_named(setup.fallback_model, model)
    changes: dict[str, Any] = {
        "model": model,
        "fallback_model": None if fallback == model else fallback,
        "system_prompt": prompt,
        "instructions": setup.append_system_prompt,
        "output_type": setup.json_schema,
        "agents": {"general-purpose": GENERAL_PURPOSE, **(base.agents or {}), **agents} if agents else None,
        "mcp_servers": {**(base.mcp_servers or {}), **_outside_servers(setup)} or None,
        "allowed_tools": setup.allowed_tools or None,
        "disallowed_tools": setup.disallowed_tools or None,
        "sandbox": setup.sandbox,
        "add_dirs": setup.additional_directories,
        "permission_mode": setup.permission_mode and mode_named(setup.permission_mode),
        "capabilities": [*capabilities, *_limits(setup)] or None,
    }
    options = overlay(base, {name: value for name, value in changes.items() if value is not None}, _ADDED)
    return _with_builtins(options, setup) if setup.from_sdk else options


def in_process_servers(setup: Setup) -> dict[str, float | None]:
    """Each with the seconds that a call may take."""
    servers = {name: each for name, each in setup.mcp_servers.items() if each.get("type") == "sdk"}
    servers |= {name: setup.sdk_mcp_server_configs.get(name, {}) for name in setup.sdk_mcp_servers}
    return {name: _server(name, each).get("call_timeout") for name, each in servers.items()}


def _outside_servers(setup: Setup) -> dict[str, dict[str, Any]]:
    return {
        name: _server(name, each) for name, each in setup.mcp_servers.items() if each.get("type") != "sdk"
    }


def _server(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    match given:
        case {"tools": [dict(), *_]}:
            raise cannot_honour(f"the tool policies of the MCP server {name!r}", "Use disallowed tools.")
        case {"timeout": int(milliseconds) | float(milliseconds)}:
            given = {**given, "call_timeout": milliseconds / 1000}
    return {key: value for key, value in given.items() if key not in ("timeout", "alwaysLoad")}


def _agent(name: str, given: dict[str, Any], main_model: Model | str | None) -> AgentDefinition:
    try:
        agent = msgspec.convert(given, _Agent)
    except msgspec.ValidationError as error:
        raise UserError(f"The agent {name!r} is not valid: {error}") from None
    others = sorted(key for key in given.keys() - _Agent.__struct_encode_fields__ if given[key] is not None)
    if "maxTurns" in others or given.get("permissionMode") in ("default", "plan", "dontAsk"):
        raise cannot_honour(f"maxTurns or permissionMode of the agent {name!r}")
    ignore(others, f"of the agent {name!r}")
    tools = None if agent.tools is None or "*" in agent.tools else tools_named(agent.tools)
    if denied := tools_named(rule.partition("(")[0] for rule in agent.disallowed_tools or ()):
        tools = [
            tool
            for tool in (BUILTINS if tools is None else tools)
            if not any(fnmatchcase(tool, rule) or tool.startswith(f"{rule}__") for rule in denied)
        ]
    model = model_named(agent.model, main_model or "local")
    return AgentDefinition(
        agent.description, agent.prompt, tools, None if model == (main_model or "local") else model
    )


def _limits(setup: Setup) -> list[AnyCapability]:
    def only_listed_skills(call: PreToolUseInput) -> HookResult | None:
        listed = call.args.get("skill") in (setup.skills or ())
        return None if listed else HookResult(decision="deny", reason="This skill is not enabled.")

    limits: list[AnyCapability] = (
        [] if setup.max_budget_usd is None else [_SharedBudget(setup.max_budget_usd)]
    )
    return [*limits, Hooks(pre_tool_use=only_listed_skills, matcher="Skill")] if setup.skills else limits


def _with_builtins(options: AgentOptions, setup: Setup) -> AgentOptions:
    """In the SDKs, the choice of tools, the prompt and the project's files do not depend on each other."""
    cwd, reads_project = cwd_of(options), "project" in setup.sources
    tools = [*BUILTINS, "Agent", "Skill"] if setup.tools is None else tools_named(setup.tools)
    has_skills = reads_project and "Skill" in tools and setup.skills != []
    changes: dict[str, Any] = {
        "builtin_tools": False,
        "tools": [name for name in tools if name in BUILTINS],
        "agents": options.agents or {"general-purpose": GENERAL_PURPOSE} if "Agent" in tools else {},
        "skill_directories": [
            folder
            for folder in (DEFAULT_DIRECTORY, ".claude/skills")
            if has_skills and (cwd / folder).is_dir()
        ],
    }
    if options.system_prompt is None:
        changes["system_prompt"] = SYSTEM_PROMPT.format(cwd=cwd)
    if reads_project:
        changes["capabilities"] = ProjectInstructions()
        if text := instructions_in(cwd, "CLAUDE.md", cwd):
            changes["instructions"] = text
    return overlay(options, changes, _ADDED)


async def restated(options: AgentOptions, store: Store) -> AgentOptions:
    """An SDK gives all its options at each start, so they replace those of a session that an SDK began.

    Any other session keeps the restrictions that it had.
    """
    if not (earlier := await earlier_session(store, options)):
        return overlay(options, {"metadata": _BEGUN_BY_AN_SDK})
    had, changes = earlier.access, dict[str, Any]()
    if _BEGUN_BY_AN_SDK.items() <= earlier.metadata.items():
        changes["permission_mode"] = options.permission_mode or "default"
        changes["disallowed_tools"] = list(options.disallowed_tools)
        changes["sandbox"] = options.sandbox or False
        if had and had.guards:
            changes["capabilities"] = _NoHooks()
    elif had:
        changes["tools"] = [name for name in options.tools or () if name in had.builtin_tools]
    return overlay(options, changes, ["capabilities"])
