"""Translates one agent's part of a run's log into session events."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import msgspec

from .. import messages as m
from ..capabilities.masking import Masker
from ..core.conversation import Journaled
from ..core.journal import RunRecord
from ..core.response_writer import text_of
from ..messages import payloads as p
from ..messages.record import Record, to_plain
from .events import SessionEvent
from .view import PartCut, Speaker

if TYPE_CHECKING:
    from .writer import SessionWriter


class MessageSoFar(msgspec.Struct):
    """The current response, while its `assistant.message` is being put together."""

    message_id: str | None = None
    reasoning_id: str | None = None
    texts: list[str] = []
    thoughts: list[str] = []
    requests: list[p.ToolRequest] = []
    calls: dict[int, m.ToolCallPart] = {}
    size: int = 0
    finish_reason: m.FinishReason | None = None
    whole: bool = False
    told: bool = False


class Narrator:
    def __init__(self, writer: SessionWriter, speaker: Speaker) -> None:
        self._writer, self._shown = writer, writer.shown
        self._speaker = speaker
        self._agent = (speaker.agent_id, speaker.parent_tool_use_id) if speaker.agent_id else None
        self._mask = writer.mask
        self._deltas = writer.deltas
        self._counts_bytes = not writer.recorder.info.host  # A server would not send the count.
        # A turn that is open already had its message from an earlier run.
        self.reply = MessageSoFar(told=bool(self._open(p.AssistantTurnStartData)))
        self._held: list[RunRecord] = []
        """A response is stored with its `assistant.message`, and what follows it must not overtake it."""
        self._proposed: m.ChangeProposed | None = None
        self._began = time.monotonic()
        self._tokens = self._tool_calls = self._tokens_before_compaction = 0
        earlier = reversed(() if self._agent else writer.ledger.journal.messages)
        self._context_tokens = next(
            (e.usage.context_tokens for e in earlier if isinstance(e, m.ModelResponse)), 0
        )

    def _add(self, data: Record) -> SessionEvent:
        return self._writer.add(data, self._agent)

    def _next_id(self) -> str:
        return self._writer.recorder.next_id()

    def _open(self, kind: type, id: str | None = None) -> SessionEvent | None:
        return self._shown.get(kind, self._speaker.agent_id, id)

    def _count_bytes(self) -> None:
        if self._counts_bytes:
            self._writer.recorder.add(p.AssistantStreamingDeltaData(self.reply.size), self._agent)

    def tell(self, events: list[m.LogEvent]) -> None:
        counted = self.reply.size
        for event in events:
            if type(event) is m.PartDeltaEvent:
                if self._deltas:
                    self._delta(event.index, event.delta)
                continue
            if self.reply.size > counted:
                self._count_bytes()
            if isinstance(event, m.LifecycleEvent):
                self._lifecycle(event)
            else:
                self._content(event)
            counted = self.reply.size
        if self.reply.size > counted:
            self._count_bytes()

    def _delta(self, index: int, delta: m.ModelResponsePartDelta) -> None:
        reply = self.reply
        data: Record
        if type(delta) is m.TextPartDelta:
            data = p.AssistantMessageDeltaData(
                reply.message_id or self._start_message(), text := delta.content_delta
            )
        elif type(delta) is m.ThinkingPartDelta:
            reply.reasoning_id = (
                reply.reasoning_id or self._shown.request_id(self._speaker.agent_id) or self._next_id()
            )
            data = p.AssistantReasoningDeltaData(reply.reasoning_id, text := delta.content_delta or "")
        elif type(delta) is m.ToolCallPartDelta and (call := reply.calls.get(index)):
            data = p.AssistantToolCallDeltaData(
                call.tool_call_id, text := delta.args_delta or "", call.tool_name
            )
        else:
            return
        reply.size += len(text) if text.isascii() else len(text.encode())
        self._writer.recorder.add(data, self._agent)

    def _start_message(self) -> str:
        self.reply.message_id = message_id = self._next_id()
        self._add(p.AssistantMessageStartData(message_id))
        return message_id

    def _start_part(self, index: int, part: m.ModelResponsePart) -> None:
        if self.reply.told:
            self.reply = MessageSoFar(whole=self.reply.whole)  # A processor held this back past its turn.
        if not self._deltas:
            return
        text = text_of(part)
        size = self.reply.size + len(text.encode())
        if isinstance(part, m.ToolCallPart):
            self.reply.calls[index] = part
            delta: m.ModelResponsePartDelta = m.ToolCallPartDelta(args_delta=text)
        elif text and isinstance(part, m.TextPart | m.ThinkingPart):
            delta = m.TextPartDelta(text) if isinstance(part, m.TextPart) else m.ThinkingPartDelta(text)
        else:
            return
        if self._counts_bytes:
            self._add(p.AssistantStreamingDeltaData(size))
        self._delta(index, delta)

    def _end_part(self, part: m.ModelResponsePart) -> None:
        if isinstance(part, m.TextPart):
            self.reply.texts.append(part.content)
        elif isinstance(part, m.ThinkingPart):
            self.reply.thoughts.append(part.content)

    def _tell_reply(self) -> None:
        reply = self.reply
        content, reasoning = "".join(reply.texts), "".join(reply.thoughts)
        if reply.told or not (reply.whole or content or reasoning or reply.requests or reply.message_id):
            return
        reply.told = True
        reply.message_id = reply.message_id or self._next_id()
        finish_reason = reply.finish_reason if reply.whole else "interrupted"
        self._add(
            p.AssistantMessageData(
                reply.message_id, content, reply.requests or None, reasoning or None, finish_reason
            )
        )
        if reasoning:
            reply.reasoning_id = reply.reasoning_id or self._next_id()
            self._add(p.AssistantReasoningData(reply.reasoning_id, reasoning))

    def _arguments(self, tool_call_id: str) -> dict[str, Any] | None:
        call = self._speaker.calls.get(tool_call_id)
        return call.args_as_dict() if call else None

    def _tool_start(self, tool_call_id: str, name: str) -> None:
        if not self._open(p.ToolExecutionStartData, tool_call_id):
            server = self._writer.mcp_server_of(name)
            self._add(p.ToolExecutionStartData(tool_call_id, name, self._arguments(tool_call_id), server))

    def _content(self, event: m.AgentStreamEvent) -> None:
        match event:
            case m.PartStartEvent(index, part):
                self._start_part(index, part)
            case m.PartEndEvent(_, part):
                self._end_part(part)
            case m.FunctionToolCallEvent(call):
                self.reply.requests.append(
                    p.ToolRequest(call.tool_call_id, call.tool_name, call.args_as_dict())
                )
            case m.OutputToolCallEvent(call):
                self.reply.texts += ["\n\n" if self.reply.texts else "", call.args_as_json_str()]
            case m.ModelResponseRejectedEvent(reason=reason):
                self._retract(reason)
            case m.FunctionToolResultEvent(result):
                self._tell_reply()
                self._tool_start(result.tool_call_id, result.tool_name)
                self._tool_calls += 1
                self._add(tool_completion(result, self._writer.mcp_server_of(result.tool_name)))
            case m.ToolOutputEvent(tool_call_id, output):
                self._add(p.ToolExecutionPartialResultData(tool_call_id, output))
            case m.ToolProgressEvent(tool_call_id, message):
                self._add(p.ToolExecutionProgressData(tool_call_id, message))
            case m.CompactionStartEvent():
                self._tokens_before_compaction = event.tokens_before
                self._add(p.SessionCompactionStartData(event.reason, event.tokens_before))
            case m.CompactionEndEvent(summary, removed, tokens_after, error):
                before, self._context_tokens = self._tokens_before_compaction, tokens_after
                self.reply.whole = False  # The summary's request was for no message.
                self._add(
                    p.SessionCompactionCompleteData(
                        error is None, error, before, tokens_after, removed, summary
                    )
                )
            case m.CustomEvent():
                self._add(p.SessionCustomData(event.name, to_plain(event.to_payload()), event.tool_call_id))

    def _lifecycle(self, event: m.LifecycleEvent) -> None:
        match event:
            case Journaled(record):
                if self._held or isinstance(record, m.ModelResponse):
                    self._held.append(record)
                else:
                    self._writer.remember(record, self._agent)
            case PartCut(_, part):
                self.reply.whole = False
                self._end_part(part)
            case m.TurnStart(turn, length):
                self._tell_reply()
                self.reply = MessageSoFar()
                self._add(p.AssistantTurnStartData(str(turn)))
                self._add(p.SessionUsageInfoData(self._writer.token_limit, self._context_tokens, length))
            case m.ModelCallStart(turn, model):
                self.reply.whole = False
                self._add(p.ModelCallStartData(str(turn), model))
            case m.ModelCallRetry(model, attempt, retries, delay, error, status):
                self._add(
                    p.ModelCallRetryData(
                        model, attempt, retries, timedelta(seconds=delay), self._mask(error), status
                    )
                )
            case m.ModelCallEnd():
                self._add(self._usage(event))
            case m.Retracted(reason):
                self._retract(reason)
            case m.ToolsStart():
                self._end_reply()
            case m.ToolStart(tool_call_id) if call := self._speaker.calls.get(tool_call_id):
                self._tool_start(tool_call_id, call.tool_name)
            case m.PermissionRequested() | m.ResultRequested() if (
                event.request_id not in self._shown.questions()
            ):
                self._add(self._question(event))
            case m.PermissionCompleted(id, _, outcome, by) if asked := self._shown.questions().get(id):
                self._add(question_end(asked, outcome, by))
            case m.ResultReceived(id, by) if asked := self._shown.questions().get(id):
                self._add(question_end(asked, by=by))
            case m.PromptSteered(prompt):
                self._writer.announce(self._writer.ledger.active[prompt.id or ""], "steering")
            case m.ChangeProposed():
                self._proposed = event
            case m.ToolsChanged(model, tools):
                self._add(p.SessionToolsUpdatedData(model, tools))
            case m.McpStatusChanged(name, status, problem):
                self._add(p.SessionMcpServerStatusChangedData(name, status, problem and self._mask(problem)))
            case m.TaskChanged():
                self._writer.task_changed(event)
            case m.HookStart(id, hook_type, tool_call_id):
                self._add(p.HookStartData(id, hook_type, tool_call_id))
            case m.HookEnd(id, hook_type, problem):
                detail = None if problem is None else p.ErrorDetail(self._mask(problem))
                self._add(p.HookEndData(id, hook_type, problem is None, detail))
            case m.SkillInvoked(name, path):
                self._add(p.SkillInvokedData(name, path))
            case m.TurnEnd():
                self._end_reply()
                if begun := self._open(p.AssistantTurnStartData):
                    self._add(p.AssistantTurnEndData(begun.data.turn_id))
            case m.SubagentStart(_, call_id, name, description) if not self._open(p.SubagentStartedData):
                self._add(p.SubagentStartedData(call_id, name, name, self._mask(description)))
            case m.RunEnd(outcome) if outcome != "paused":
                self._end_reply()
                if start := self._speaker.start:
                    self._add(self._subagent_end(start, outcome))

    def _end_reply(self) -> None:
        self._tell_reply()
        while self._held:
            self._writer.remember(self._held.pop(0), self._agent)

    def _question(self, event: m.PermissionRequested | m.ResultRequested) -> Record:
        id, call_id, name = event.request_id, event.tool_call_id, event.tool_name
        arguments = self._arguments(call_id)
        if event.changed_input:
            arguments = m.ToolCallPart(name, Masker(self._mask).json(event.changed_input)).args_as_dict()
        if isinstance(event, m.PermissionRequested):
            about = (
                self._mask(event.reason),
                event.session_scope,
                event.real_path and self._mask(event.real_path),
            )
            change = self._change(arguments)
            return p.PermissionRequestedData(
                id, p.PermissionRequest(call_id, name, arguments, *about, event.needs_staff, change)
            )
        if event.question_kind == "external":
            return p.ExternalToolRequestedData(id, call_id, name, arguments)
        question, choices = (arguments or {}).get("question", ""), (arguments or {}).get("choices")
        return p.UserInputRequestedData(
            id, call_id, str(question), [*map(str, choices)] if isinstance(choices, list) else None
        )

    def _change(self, shown_arguments: dict[str, Any] | None) -> m.FileChange | None:
        """A diff would show what a processor hid of the arguments."""
        proposed, self._proposed, masker = self._proposed, None, Masker(self._mask)
        if not proposed or masker.value(proposed.args) != shown_arguments:
            return None
        change = proposed.change
        return m.FileChange(self._mask(change.path), change.kind, self._mask(change.diff))

    def _retract(self, reason: str) -> None:
        reply, self.reply = self.reply, MessageSoFar()
        if reply.message_id or reply.reasoning_id or reply.calls:
            self._add(
                p.AssistantMessageRetractedData(reply.message_id, reply.reasoning_id, self._mask(reason))
            )

    def _usage(self, event: m.ModelCallEnd) -> Record:
        self.reply.whole, self.reply.finish_reason = not event.cut_short, event.finish_reason
        self._writer.usage.add(event.usage, event.model, event.provider)
        self._writer.api_seconds += event.duration
        self._context_tokens = event.usage.context_tokens or self._context_tokens
        self._tokens += event.usage.total_tokens
        waited = event.time_to_first_token
        return p.AssistantUsageData(
            event.model,
            event.provider,
            **msgspec.structs.asdict(event.usage),
            finish_reason="interrupted" if event.cut_short else event.finish_reason,
            duration=timedelta(seconds=event.duration),
            time_to_first_token=None if waited is None else timedelta(seconds=waited),
        )

    def _subagent_end(self, start: m.SubagentStart, outcome: m.Outcome) -> Record:
        if outcome != "finished":
            problem = "It was stopped." if outcome == "aborted" else "It failed. The call's result says why."
            return p.SubagentFailedData(start.parent_tool_use_id, start.name, start.name, problem)
        duration = timedelta(seconds=time.monotonic() - self._began)
        return p.SubagentCompletedData(
            start.parent_tool_use_id, start.name, start.name, duration, self._tokens, self._tool_calls
        )


def question_end(
    asked: SessionEvent, outcome: m.PermissionOutcome = "cancelled", by: str | None = None
) -> Record:
    ids = asked.data.request_id, asked.data.tool_call_id
    if isinstance(asked.data, p.PermissionRequestedData):
        return p.PermissionCompletedData(*ids, p.PermissionResult(outcome), by)
    if isinstance(asked.data, p.UserInputRequestedData):
        return p.UserInputCompletedData(*ids, by)
    return p.ExternalToolCompletedData(*ids, by)


def tool_completion(result: m.ToolReturnPart, server: str | None = None) -> p.ToolExecutionCompleteData:
    ids, text = (result.tool_call_id, result.tool_name), result.model_response_str()
    if result.outcome == "success":
        return p.ToolExecutionCompleteData(*ids, True, p.ToolResultContent(text), None, server)
    return p.ToolExecutionCompleteData(*ids, False, None, p.ErrorDetail(text, result.outcome), server)
