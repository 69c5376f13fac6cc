"""Translates a session's log into the messages of `query()`."""

from __future__ import annotations

import itertools
import json
import time
from typing import Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from ... import messages as m
from ...capabilities.masking import Masker
from ...core.response_writer import text_of
from ...core.usage import RunUsage
from ...exceptions import OutputRetriesExceeded, UsageLimitExceeded
from ...messages.record import to_plain
from ...sessions.driver import Driver, Ticket
from ...sessions.questions import OpenQuestion
from ...sessions.rewinding import turn_id_prefix
from ...sessions.view import PartCut, Passage, Speaker, shown_answer
from .messages import (
    AssistantMessage,
    ContentBlock,
    InitSystemMessage,
    Message,
    ResultMessage,
    ResultSubtype,
    StopReason,
    StreamEvent,
    SystemMessage,
    TaskNotificationMessage,
    TaskProgressMessage,
    TaskStartedMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)

STOP_REASONS: dict[str, StopReason] = {
    "stop": "end_turn",
    "length": "max_tokens",
    "content_filter": "refusal",
    "tool_call": "tool_use",
}
LIMIT_SUBTYPES: dict[str, ResultSubtype] = {
    "request_limit": "error_max_turns",
    "cost_limit": "error_max_budget_usd",
}
SYSTEM_CLASSES = {
    "init": InitSystemMessage,
    "task_started": TaskStartedMessage,
    "task_progress": TaskProgressMessage,
    "task_notification": TaskNotificationMessage,
}


class Response(msgspec.Struct):
    """What one agent has shown of its current response."""

    id: str = ""
    model: str = ""
    end: m.ModelCallEnd | None = None
    begun: set[int] = set()
    maybe_answer: list[m.PartEndEvent | PartCut] = []
    """Text that is the structured answer, unless a tool call follows."""
    held: list[AssistantMessage] = []
    """The latest block waits to learn whether it is the last, which is only sent once it is stored."""
    cut: list[AssistantMessage] = []
    texts: list[str] = []
    shown: bool = False


class Translator:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._session_id = driver.session_id
        self._partial = driver.config.streaming
        self._structured = not driver.config.output.allows_text
        self._id_prefix, self._counter = str(uuid4())[:28], itertools.count()
        self._out: list[Message] = []
        self._tasks: dict[str, str] = {}
        self._asked: set[str] = set()
        self._compaction: dict[str, Any] = {}
        self._begin_prompt()
        if driver.ledger.active:
            self._turns = driver.ledger.journal.turns()
            self._id_prefix = turn_id_prefix(next(iter(driver.ledger.active)), self._turns)

    def _begin_prompt(self) -> None:
        self._responses: dict[Speaker, Response] = {}
        self._denials: list[dict[str, Any]] = []
        self._api_seconds, self._turns = 0.0, 0

    def _uuid(self) -> str:
        return f"{self._id_prefix}{next(self._counter):08x}"

    def init(self) -> SystemMessage:
        driver = self._driver
        capabilities = driver.capabilities
        return system_message(
            "init",
            self._session_id,
            self._uuid(),
            cwd=str(driver.config.cwd),
            model=driver.config.model_name,
            tools=driver.tool_names(),
            mcp_servers=driver.mcp_statuses(),
            skills=[skill.name for each in capabilities for skill in each.get_skills()],
            permissionMode=driver.policy.mode,
        )

    def translate(self, passages: list[Passage], settled: list[Ticket]) -> list[Message]:
        """The messages for these passages, then the result of each prompt that they settled."""
        out: list[Message] = []
        self._out = out
        for speaker, events in passages:
            response = self._responses.get(speaker) or self._responses.setdefault(speaker, Response())
            for event in events:
                if type(event) is not m.PartDeltaEvent:
                    self._translate(event, speaker, response)
                elif self._partial and event.index in response.begun:
                    self._stream_delta(event.index, event.delta, speaker)
        if (waiting := self._driver.recorder.info.questions) and waiting.keys() - self._asked:
            out += self._new_questions()
        out += map(self._result, settled)
        self._out = []  # A run that waits for its next read holds on to nothing.
        return out

    def _new_questions(self) -> list[Message]:
        shown, waiting = self._driver.writer.shown.questions(), self._driver.recorder.info.questions
        new = [OpenQuestion(self._session_id, None, shown[id]) for id in waiting if id not in self._asked]
        self._asked = set(waiting)
        return [
            system_message(
                "question",
                self._session_id,
                self._uuid(),
                kind=each.kind,
                **json.loads(each.event.to_json())["data"],
            )
            for each in new
        ]

    def paused(self) -> ResultMessage:
        """In place of the result of a prompt that waits for an answer."""
        result = self._result(self._driver.tickets[next(iter(self._driver.ledger.active))])
        result.subtype, result.is_error, result.stop_reason, result.errors = "paused", False, "tool_use", None
        return result

    def _stream(self, event: dict[str, Any], speaker: Speaker) -> None:
        self._out.append(
            StreamEvent(self._uuid(), self._session_id, event, speaker.parent_tool_use_id, speaker.agent_id)
        )

    def _stream_delta(self, index: int, delta: m.ModelResponsePartDelta, speaker: Speaker) -> None:
        if type(delta) is m.TextPartDelta:
            change = {"type": "text_delta", "text": delta.content_delta}
        elif type(delta) is m.ThinkingPartDelta and delta.content_delta:
            change = {"type": "thinking_delta", "thinking": delta.content_delta}
        else:
            return
        self._stream({"type": "content_block_delta", "index": index, "delta": change}, speaker)

    def _system(self, subtype: str, speaker: Speaker, **fields: Any) -> None:
        if speaker.agent_id:
            fields |= {"agent_id": speaker.agent_id, "parent_tool_use_id": speaker.parent_tool_use_id}
        self._out.append(system_message(subtype, self._session_id, self._uuid(), **fields))

    def _may_be_the_value(self, part: m.ModelResponsePart, speaker: Speaker) -> bool:
        """A structured answer can come as text, and it appears only in the result."""
        hidden = self._structured and not speaker.agent_id and isinstance(part, m.TextPart)
        return hidden and text_of(part).lstrip()[:1] in ("", "{", "[", "`")

    def _start_block(
        self, index: int, part: m.ModelResponsePart, speaker: Speaker, response: Response
    ) -> None:
        self._release(response)
        if not isinstance(part, m.TextPart | m.ThinkingPart):
            return
        response.begun.add(index)
        if self._partial:
            response.shown = True
            block = {"type": part.part_kind, part.part_kind: ""}
            self._stream({"type": "content_block_start", "index": index, "content_block": block}, speaker)
            if part.content:
                kind = m.TextPartDelta if isinstance(part, m.TextPart) else m.ThinkingPartDelta
                self._stream_delta(index, kind(part.content), speaker)

    def _end_block(self, event: m.PartEndEvent | PartCut, speaker: Speaker, response: Response) -> None:
        index, part = event.index, event.part
        if not isinstance(part, m.TextPart | m.ThinkingPart):
            return
        if index not in response.begun:
            self._start_block(index, part, speaker, response)
        response.begun.remove(index)
        if self._partial:
            self._stream({"type": "content_block_stop", "index": index}, speaker)
        block: ContentBlock = TextBlock(part.content)
        if isinstance(part, m.ThinkingPart):
            block = ThinkingBlock(part.content, part.signature or "")
        else:
            response.texts.append(part.content)
        (response.cut if type(event) is PartCut else response.held).append(
            self._message(block, speaker, response)
        )

    def _message(self, block: ContentBlock, speaker: Speaker, response: Response) -> AssistantMessage:
        return AssistantMessage(
            [block],
            response.model,
            response.id,
            speaker.parent_tool_use_id,
            session_id=self._session_id,
            uuid=self._uuid(),
            agent_id=speaker.agent_id,
        )

    def _release(self, response: Response, *, last: bool = False) -> None:
        if held := response.held:
            if last and (end := response.end):
                reason = STOP_REASONS.get(end.finish_reason or "")
                held[-1] = replace(held[-1], usage=usage_fields(end.usage), stop_reason=reason)
            self._out += held
            response.held, response.shown = [], True

    def _tool_result(self, result: m.ToolReturnPart, speaker: Speaker) -> None:
        block = ToolResultBlock(result.tool_call_id, result.model_response_str(), result.outcome != "success")
        self._out.append(
            UserMessage(
                [block],
                self._uuid(),
                speaker.parent_tool_use_id,
                result.content,
                self._session_id,
                speaker.agent_id,
            )
        )
        if result.outcome == "denied":
            call = speaker.calls.get(result.tool_call_id)
            denial = {"tool_name": result.tool_name, "tool_use_id": result.tool_call_id}
            self._denials.append(denial | {"tool_input": call.args_as_dict() if call else {}})

    def _translate(self, event: m.LogEvent, speaker: Speaker, response: Response) -> None:
        mask = self._driver.writer.mask
        match event:
            case m.PartStartEvent(index, part) if not self._may_be_the_value(part, speaker):
                self._start_block(index, part, speaker, response)
            case m.PartEndEvent(index, part) | PartCut(index, part):
                if index not in response.begun and self._may_be_the_value(part, speaker):
                    response.maybe_answer.append(event)
                else:
                    self._end_block(event, speaker, response)
            case m.FunctionToolCallEvent(call):
                while response.maybe_answer:
                    self._end_block(response.maybe_answer.pop(0), speaker, response)
                response.texts = []  # Not the answer, even if a processor held it back until the last turn.
                block = ToolUseBlock(call.tool_call_id, call.tool_name, call.args_as_dict())
                response.held.append(self._message(block, speaker, response))
            case m.FunctionToolResultEvent(result):
                self._release(response)
                self._tool_result(result, speaker)
            case m.TurnStart():
                if not speaker.agent_id:
                    self._id_prefix = turn_id_prefix(self._driver.prompt_id, event.turn)
                    self._turns = event.turn
                response.id, response.texts, response.shown, response.end = self._uuid(), [], False, None
                response.maybe_answer = []
            case m.ModelCallStart(_, model):
                response.model = model
            case m.ModelCallEnd():
                response.end = None if event.cut_short else event
                self._api_seconds += event.duration
            case m.ToolsStart() | m.TurnEnd():
                self._release(response, last=True)
            case m.RunEnd(outcome):
                self._release(response)
                if outcome == "aborted":  # A stop keeps the partial reply, but a failure gives no answer.
                    self._out += [replace(message, stop_reason="interrupted") for message in response.cut]
            case m.Retracted(reason) | m.ModelResponseRejectedEvent(reason=reason):
                if response.shown:
                    self._system("retracted", speaker, message_id=response.id, reason=mask(reason))
                response.id, response.shown = self._uuid(), False
                response.held, response.cut, response.texts, response.maybe_answer = [], [], [], []
            case m.ModelCallRetry(model, attempt, max_retries, delay, error, status):
                retry = {
                    "attempt": attempt,
                    "max_retries": max_retries,
                    "retry_delay_ms": round(delay * 1000),
                }
                self._system(
                    "api_retry", speaker, **retry, error_status=status, error=mask(error), model=model
                )
            case m.CompactionStartEvent(reason, tokens_before=tokens):
                trigger = "manual" if reason == "manual" else "auto"
                self._compaction = {"trigger": trigger, "reason": reason, "pre_tokens": tokens}
                self._system("status", speaker, status="compacting")
            case m.CompactionEndEvent(error=None):
                self._system("compact_boundary", speaker, compact_metadata=self._compaction)
            case m.CompactionEndEvent(error=problem):
                self._system("status", speaker, status=None, error=problem)
            case m.McpStatusChanged(name, status, problem):
                self._system("mcp_status", speaker, name=name, status=status, error=problem and mask(problem))
            case m.TaskChanged():
                self._task_changed(event, speaker)
            case m.ToolProgressEvent(call_id, message):
                self._system(
                    "task_progress", speaker, task_id=call_id, tool_use_id=call_id, description=message
                )
            case m.CustomEvent():
                payload = to_plain(event.to_payload())
                self._system(
                    "custom", speaker, name=event.name, payload=payload, tool_use_id=event.tool_call_id
                )

    def _task_changed(self, task: m.TaskChanged, speaker: Speaker) -> None:
        running = task.status == "running"
        self._tasks[task.task_id] = description = self._driver.writer.mask(task.description)
        if not running:
            del self._tasks[task.task_id]
        fields = {"task_id": task.task_id, "tool_use_id": task.tool_call_id, "description": description}
        self._system(
            "task_started" if running else "task_notification", speaker, **fields, status=task.status
        )
        self._system("status", speaker, status=None, background_tasks=list(self._tasks))

    def _result(self, ticket: Ticket) -> ResultMessage:
        run, error = ticket.run, ticket.error
        main = next(
            (each for speaker, each in self._responses.items() if not speaker.agent_id and each.id),
            Response(),
        )
        usage = run.usage if run else RunUsage()
        result = ResultMessage(
            "success",
            duration_ms=round((time.monotonic() - ticket.submitted) * 1000),
            duration_api_ms=round(self._api_seconds * 1000),
            is_error=ticket.outcome != "finished",
            num_turns=self._turns,
            session_id=self._session_id,
            total_cost_usd=usage.cost,
            usage=usage_fields(usage),
            permission_denials=self._denials,
            uuid=self._uuid(),
        )
        if run and not result.is_error:
            result.stop_reason = STOP_REASONS.get((main.end and main.end.finish_reason) or "stop")
            if self._structured or not isinstance(run.lifetime.output, str):
                result.structured_output = output = run.lifetime.output
                if run.conversation.hides_text:
                    result.shown_output = Masker.of(run).value(to_plain(output))
            else:
                # If another process had come as far as the answer, this one has shown none of it.
                shown = "".join(main.texts) if main.id or not ticket.reply else ticket.reply.data.content
                result.result = shown_answer(run, shown)
        else:
            result.subtype, result.stop_reason = _error_subtype(error), None if error else "interrupted"
            result.errors = [
                self._driver.writer.describe(error).message if error else "The run was interrupted."
            ]
        self._begin_prompt()
        return result


def with_deltas_merged(messages: list[Message]) -> list[Message]:
    def block_of(message: Message) -> object:
        if isinstance(message, StreamEvent) and "delta" in (event := message.event):
            return message.agent_id, event["index"], event["delta"]["type"]
        return id(message)

    merged: list[Message] = []
    for _, group in itertools.groupby(messages, block_of):
        first, *rest = run = list[Any](group)
        if rest:
            field = first.event["delta"]["type"].removesuffix("_delta")
            delta = first.event["delta"] | {field: "".join(each.event["delta"][field] for each in run)}
            first = replace(first, event=first.event | {"delta": delta})
        merged.append(first)
    return merged


def _error_subtype(error: BaseException | None) -> ResultSubtype:
    if isinstance(error, OutputRetriesExceeded):
        return "error_max_structured_output_retries"
    limit = error.limit if isinstance(error, UsageLimitExceeded) else ""
    return LIMIT_SUBTYPES.get(limit, "error_during_execution")


def usage_fields(usage: m.RequestUsage | RunUsage) -> dict[str, int]:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }


def system_message(subtype: str, session_id: str, uuid: str, /, **fields: Any) -> SystemMessage:
    line = {"type": "system", "subtype": subtype, **fields, "uuid": uuid, "session_id": session_id}
    return SYSTEM_CLASSES.get(subtype, SystemMessage)(subtype, line)
