"""Translates one agent's part of a run's log into session events."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import msgspec

from ... import messages as m
from ...core.response_writer import text_of
from ...exceptions import HeadraceError, ModelError
from ...messages import payloads as p
from ...messages.record import Record, to_plain
from ..view import PartCut, Speaker
from .events import SessionEvent
from .recorder import Recorder

TITLE_LENGTH = 80


class Reply(msgspec.Struct):
    """What has been shown of the current response."""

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
    def __init__(
        self,
        recorder: Recorder,
        speaker: Speaker,
        mask: Callable[[str], str],
        *,
        deltas: bool,
        token_limit: int | None = None,
        context_tokens: int = 0,
    ) -> None:
        self._recorder = recorder
        self._speaker = speaker
        self._mask = mask
        self._deltas = deltas
        self._token_limit = token_limit
        self.reply = Reply()
        self._turn_id = ""
        self._started: set[str] = set()
        self._began = time.monotonic()
        self._tokens = self._tool_calls = self._tokens_before_compaction = 0
        self.context_tokens = context_tokens
        self.last_message: SessionEvent | None = None

    def _add(self, data: Record) -> SessionEvent:
        return self._recorder.add(data, self._speaker)

    def tell(self, events: list[m.LogEvent]) -> None:
        counted = self.reply.size
        for event in events:
            if type(event) is m.PartDeltaEvent:
                if self._deltas:
                    self._delta(event.index, event.delta)
                continue
            if self.reply.size > counted:
                self._add(p.AssistantStreamingDeltaData(self.reply.size))
            if (
                data := self._lifecycle(event)
                if isinstance(event, m.LifecycleEvent)
                else self._content(event)
            ):
                self._add(data)
            counted = self.reply.size
        if self.reply.size > counted:
            self._add(p.AssistantStreamingDeltaData(self.reply.size))

    def _delta(self, index: int, delta: m.ModelResponsePartDelta) -> None:
        reply = self.reply
        data: Record
        if type(delta) is m.TextPartDelta:
            data = p.AssistantMessageDeltaData(
                reply.message_id or self._start_message(), text := delta.content_delta
            )
        elif type(delta) is m.ThinkingPartDelta:
            reply.reasoning_id = reply.reasoning_id or self._recorder.next_id()
            data = p.AssistantReasoningDeltaData(reply.reasoning_id, text := delta.content_delta or "")
        elif type(delta) is m.ToolCallPartDelta and (call := reply.calls.get(index)):
            data = p.AssistantToolCallDeltaData(
                call.tool_call_id, text := delta.args_delta or "", call.tool_name
            )
        else:
            return
        reply.size += len(text) if text.isascii() else len(text.encode())
        self._recorder.add(data, self._speaker)

    def _start_message(self) -> str:
        self.reply.message_id = message_id = self._recorder.next_id()
        self._add(p.AssistantMessageStartData(message_id))
        return message_id

    def _start_part(self, index: int, part: m.ModelResponsePart) -> None:
        if self.reply.told:
            self.reply = Reply(whole=self.reply.whole)  # A processor held this back past its turn.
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
        reply.message_id = reply.message_id or self._recorder.next_id()
        finish_reason = reply.finish_reason if reply.whole else "interrupted"
        self.last_message = self._add(
            p.AssistantMessageData(
                reply.message_id, content, reply.requests or None, reasoning or None, finish_reason
            )
        )
        if reasoning:
            reply.reasoning_id = reply.reasoning_id or self._recorder.next_id()
            self._add(p.AssistantReasoningData(reply.reasoning_id, reasoning))

    def _arguments(self, tool_call_id: str) -> dict[str, Any] | None:
        call = self._speaker.calls.get(tool_call_id)
        return call.args_as_dict() if call else None

    def _tool_start(self, tool_call_id: str, name: str) -> None:
        if tool_call_id not in self._started:
            self._started.add(tool_call_id)
            self._add(p.ToolExecutionStartData(tool_call_id, name, self._arguments(tool_call_id)))

    def _content(self, event: m.AgentStreamEvent) -> Record | None:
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
                return self._retraction(reason)
            case m.FunctionToolResultEvent(result):
                self._tell_reply()
                self._tool_start(result.tool_call_id, result.tool_name)
                self._started.remove(result.tool_call_id)
                self._tool_calls += 1
                return tool_completion(result)
            case m.ToolOutputEvent(tool_call_id, output):
                return p.ToolExecutionPartialResultData(tool_call_id, output)
            case m.ToolProgressEvent(tool_call_id, message):
                return p.ToolExecutionProgressData(tool_call_id, message)
            case m.CompactionStartEvent():
                self._tokens_before_compaction = event.tokens_before
                return p.SessionCompactionStartData(event.reason, event.tokens_before)
            case m.CompactionEndEvent(summary, removed, tokens_after, error):
                before, self.context_tokens = self._tokens_before_compaction, tokens_after
                return p.SessionCompactionCompleteData(
                    error is None, error, before, tokens_after, removed, summary
                )
            case m.CustomEvent():
                return p.SessionCustomData(event.name, to_plain(event.to_payload()), event.tool_call_id)
        return None

    def _lifecycle(self, event: m.LifecycleEvent) -> Record | None:
        match event:
            case PartCut(_, part):
                self.reply.whole = False
                self._end_part(part)
            case m.TurnStart(turn, length):
                self._tell_reply()
                self.reply, self._turn_id = Reply(), str(turn)
                self._add(p.AssistantTurnStartData(self._turn_id))
                return p.SessionUsageInfoData(self._token_limit, self.context_tokens, length)
            case m.ModelCallStart(_, model):
                self.reply.whole = False
                return p.ModelCallStartData(self._turn_id, model)
            case m.ModelCallRetry(model, attempt, retries, delay, error, status):
                return p.ModelCallRetryData(
                    model, attempt, retries, timedelta(seconds=delay), self._mask(error), status
                )
            case m.ModelCallEnd():
                return self._usage(event)
            case m.Retracted(reason):
                return self._retraction(reason)
            case m.ToolsStart():
                self._tell_reply()
                self._recorder.due = True  # No tool may run before the call to it is stored.
            case m.ToolStart(tool_call_id) if call := self._speaker.calls.get(tool_call_id):
                self._tool_start(tool_call_id, call.tool_name)
            case m.PermissionRequested(request_id, call_id, name, reason, changed, scope):
                shown = (
                    m.ToolCallPart(name, self._mask(changed)).args_as_dict()
                    if changed
                    else self._arguments(call_id)
                )
                return p.PermissionRequestedData(
                    request_id, p.PermissionRequest(call_id, name, shown, self._mask(reason), scope)
                )
            case m.PermissionCompleted(request_id, call_id, outcome):
                return p.PermissionCompletedData(request_id, call_id, p.PermissionResult(outcome))
            case m.HookStart(id, hook_type, tool_call_id):
                return p.HookStartData(id, hook_type, tool_call_id)
            case m.HookEnd(id, hook_type, problem):
                detail = None if problem is None else p.ErrorDetail(self._mask(problem))
                return p.HookEndData(id, hook_type, problem is None, detail)
            case m.SkillInvoked(name, path):
                return p.SkillInvokedData(name, path)
            case m.TurnEnd():
                self._tell_reply()
                return p.AssistantTurnEndData(self._turn_id)
            case m.SubagentStart(_, call_id, name, description):
                return p.SubagentStartedData(call_id, name, name, self._mask(description))
            case m.RunEnd(outcome):
                self._tell_reply()
                return self._subagent_end(outcome)
        return None

    def _retraction(self, reason: str) -> Record | None:
        reply, self.reply, self.last_message = self.reply, Reply(), None
        if reply.message_id or reply.reasoning_id or reply.calls:
            return p.AssistantMessageRetractedData(reply.message_id, reply.reasoning_id, self._mask(reason))
        return None

    def _usage(self, event: m.ModelCallEnd) -> Record:
        self.reply.whole, self.reply.finish_reason = True, event.finish_reason
        self.context_tokens = event.usage.total_tokens
        self._tokens += event.usage.total_tokens
        waited = event.time_to_first_token
        return p.AssistantUsageData(
            event.model,
            event.provider,
            **msgspec.structs.asdict(event.usage),
            finish_reason=event.finish_reason,
            duration=timedelta(seconds=event.duration),
            time_to_first_token=None if waited is None else timedelta(seconds=waited),
        )

    def _subagent_end(self, outcome: m.Outcome) -> Record | None:
        if not (start := self._speaker.start):
            return None
        if outcome != "finished":
            problem = "It was stopped." if outcome == "aborted" else "It failed. The call's result says why."
            return p.SubagentFailedData(start.parent_tool_use_id, start.name, start.name, problem)
        duration = timedelta(seconds=time.monotonic() - self._began)
        return p.SubagentCompletedData(
            start.parent_tool_use_id, start.name, start.name, duration, self._tokens, self._tool_calls
        )


def announce(
    recorder: Recorder,
    prompt: m.UserPromptPart,
    delivery: Literal["idle", "steering", "queued"],
    mask: Callable[[str], str],
) -> None:
    """A prompt's `user.message`. The first also gives the session its title."""
    text = mask(prompt.text)
    files = (
        []
        if isinstance(prompt.content, str)
        else [item for item in prompt.content if not isinstance(item, str)]
    )
    attachments = [file.media_type if isinstance(file, m.BinaryContent) else mask(file.url) for file in files]
    recorder.add(p.UserMessageData(prompt.id or "", text, delivery, attachments or None))
    if not recorder.info.summary and (title := " ".join(text[: 10 * TITLE_LENGTH].split())[:TITLE_LENGTH]):
        recorder.update(summary=title)
        recorder.add(p.SessionTitleChangedData(title))


def describe(error: BaseException, mask: Callable[[str], str]) -> p.SessionErrorData:
    name = type(error).__name__
    kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removesuffix("Error") or name).lower()
    message = mask(str(error) if isinstance(error, HeadraceError) else f"{name}: {error}")
    if isinstance(error, ModelError):
        return p.SessionErrorData(kind, message, error.status_code, error.request_id)
    return p.SessionErrorData(kind, message)


def tool_completion(result: m.ToolReturnPart) -> p.ToolExecutionCompleteData:
    ids, text = (result.tool_call_id, result.tool_name), result.model_response_str()
    if result.outcome == "success":
        return p.ToolExecutionCompleteData(*ids, True, p.ToolResultContent(text))
    return p.ToolExecutionCompleteData(*ids, False, error=p.ErrorDetail(text, result.outcome))
