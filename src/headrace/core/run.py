"""What the steps of one run share. `Runner` gives it a task."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self, cast

from msgspec.structs import replace

from ..messages import LogEvent, ModelResponse, QuestionKind, ToolsChanged, UserPromptPart
from .capability import AnyCapability, masks_of, tool_guards, using
from .channel import Channel
from .config import RunConfig
from .context import RunContext, RunHandle
from .conversation import Conversation
from .journal import Journal
from .lifetime import Lifetime
from .loading import precompute
from .parameters import ToolDefinition
from .stream import Stream, Streaming
from .tool import Tool
from .usage import RunUsage


class Run(RunHandle):
    parent: Run | None
    ctx: RunContext[Any]
    """Set once the model is known."""

    def __init__(
        self,
        config: RunConfig,
        prompts: Sequence[UserPromptPart],
        source: Conversation | Journal,
        *,
        id: str | None = None,
        log: Channel[LogEvent] | None = None,
        streaming: Streaming = "off",
        usage: RunUsage | None = None,
        parent: Run | None = None,
    ) -> None:
        """It takes up whatever the journal of `source` has left open, and then the prompts."""
        self.config = config
        self.prompts = prompts
        self.parent = parent
        self.effects = config.effects()
        self.id = id or self.effects.new_id()
        if isinstance(source, Journal):
            source = Conversation(self.id, config.cwd, source)
            source.clock = self.effects
        self.conversation = source
        self.stream = Stream(log, streaming, parent.stream if parent else None)
        self.lifetime = Lifetime(parent.lifetime if parent else None)
        self.usage = usage or RunUsage()
        self.inbox = []
        self.failed_turns: dict[str | None, int] = {}
        """For each tool, and for the answer under None: how many tries in a row went wrong."""

        self.opened: Sequence[AnyCapability] = ()
        """As `for_conversation` gave them. `capabilities` are what their `for_run` gave."""
        self.capabilities: list[AnyCapability] = []
        self.tool_guards: list[AnyCapability] = []
        self.tools: dict[str, Tool] = {}
        self._provided: list[Tool] = []
        self._hiders: list[AnyCapability] = []
        self.instructions: str | None = None

    def equip(self, capabilities: list[AnyCapability]) -> None:
        """A sub-agent's calls also pass its parent's guards."""
        self.conversation.masks = masks_of(capabilities)
        self.tool_guards = tool_guards(capabilities)
        if parent := self.parent:
            self.tool_guards += parent.tool_guards
            own = {type(each) for each in capabilities}
            inherited = [each for each in parent.capabilities if each.inherited and type(each) not in own]
            capabilities = [*inherited, *capabilities]
        self.capabilities = capabilities
        self.tools, self._provided = self.config.all_tools(capabilities), self._provided_tools()
        self._hiders = using(self.tool_guards, "offers")

    def _provided_tools(self) -> list[Tool]:
        return [tool for capability in self.capabilities for tool in capability.get_tools()]

    def refresh_tools(self) -> None:
        """A capability's tools can change between turns, as an MCP server's do."""
        if (provided := self._provided_tools()) != self._provided:
            self._provided = provided
            earlier, self.tools = self.tools, self.config.all_tools(self.capabilities)
            if earlier.keys() != self.tools.keys():
                offered = [name for name, tool in self.tools.items() if self.offers(tool)]
                self.stream.record(ToolsChanged(self.ctx.model.model_name, offered))

    def aside(self, journal: Journal, equipped_as: Run | None = None) -> Self:
        """The same run, for calls that are made apart from its history, or with another's tools and rules."""
        run, outer = copy.copy(self), self.conversation
        run.conversation = Conversation(outer.id, outer.cwd, journal, outer)
        run.conversation.sink = outer.sink
        if other := equipped_as:
            run.config = replace(
                other.config, deps=self.config.deps, user=self.config.user, output=self.config.output
            )
            run.capabilities, run.tool_guards, run.tools = other.capabilities, other.tool_guards, other.tools
            run._hiders = other._hiders
        return run

    def retire(self) -> RunContext[Any] | None:
        """Its context and capabilities refer back to it, which would keep the history in memory."""
        self.capabilities = []
        ctx: RunContext[Any] | None = vars(self).pop("ctx", None)
        return ctx

    @property
    def journal(self) -> Journal:
        return self.conversation.journal

    @property
    def root(self) -> Run:
        return self.parent.root if self.parent else self

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def in_session(self) -> bool:
        """Whether the reader of the log stores each batch before it takes the next."""
        return self.conversation.stored and not self.effects.durable

    def waits_for(self, kind: QuestionKind) -> bool:
        """Whether a question of this kind can be left in the journal, for someone to answer."""
        root = self.root
        return root.config.output.defers or (root.in_session and kind in root.config.waits_for)

    def offers(self, tool: Tool) -> bool:
        return not self._hiders or all(guard.offers(tool) for guard in self._hiders)

    async def offered_tools(self) -> list[ToolDefinition]:
        tools = [tool for tool in self.tools.values() if self.offers(tool)]
        if not self.effects.durable:  # A workflow may start no thread.
            new = [tool.shape for tool in tools if "definition" not in vars(tool)]
            await precompute("json_schema", new + [form.shape for form in self.config.output.forms.values()])
        return [tool.definition for tool in tools]

    def last_response(self) -> ModelResponse | None:
        messages = self.journal.messages[self.journal.run_start :]
        return next((each for each in reversed(messages) if isinstance(each, ModelResponse)), None)

    def cut_short_by(self) -> str | None:
        """What kept the model from finishing its latest response, in words."""
        reason = (response := self.last_response()) and response.finish_reason
        return {"length": "token limit", "content_filter": "provider's content filter"}.get(reason or "")


def run_of(ctx: RunContext[Any]) -> Run:
    return cast(Run, ctx.run)
