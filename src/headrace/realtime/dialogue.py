"""What each frame means. It does no I/O: events go to the run, and frames to `outbox`."""

from __future__ import annotations

import logging
import zlib
from collections import deque
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from ..core.run import Run
from ..messages import (
    FinishReason,
    MessageState,
    ModelCallEnd,
    ModelCallStart,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RealtimeInputSpeechEndEvent,
    RealtimeInputSpeechStartEvent,
    RealtimeInputTranscriptionErrorEvent,
    RealtimeResponseInterruptedEvent,
    RealtimeSessionErrorEvent,
    RealtimeTurnCompleteEvent,
    SpeechPart,
    TextPart,
    ToolCallPart,
)
from ..messages.parts import new_tool_call_id
from . import protocol
from .audio import BYTES_PER_MS, BYTES_PER_SECOND, RecentInput, to_wav
from .protocol import Frame, Item, Json, Problem, RealtimeSettings, Response, StatusDetails, Usage
from .turns import LivePart, Reply, Utterance
from .views import Playback

# A finished reply of which no more than this is unplayed counts as heard.
UNMISSED_BYTES = 100 * BYTES_PER_MS
# Turns hold their audio until they are transcribed, which some servers never do.
MAX_UNTRANSCRIBED = 8

_SPEECH, _TEXT = SpeechPart("assistant"), TextPart("")
_STATES: dict[str, MessageState] = {"cancelled": "interrupted", "failed": "incomplete"}
_REASONS: dict[str | None, FinishReason] = {"max_output_tokens": "length", "content_filter": "content_filter"}

logger = logging.getLogger("headrace")


class Dialogue:
    def __init__(
        self, run: Run, settings: RealtimeSettings, playback: Playback, explain: Callable[[str], str]
    ) -> None:
        self.outbox: deque[Json] = deque()
        self.calls_to_run: list[Reply] = []
        self.replies_done = 0
        self.busy = False
        """Whether an exchange is under way: from asking for a reply until `RealtimeTurnCompleteEvent`."""

        self._run = run
        self._history = run.conversation.messages
        self._settings = settings
        self._detection = settings.detection()
        self._playback = playback
        self._explain = explain
        self._limits = run.config.limits
        self._indexes = count()
        calls = [c.tool_call_id for m in self._history if isinstance(m, ModelResponse) for c in m.tool_calls]
        self._short_ids = {
            id: f"call_{zlib.crc32(id.encode()):08x}" for id in calls if len(id) > protocol.MAX_CALL_ID
        }

        # The server takes one response at a time, so ours goes from wanted to requested to under way.
        self._wanted = self._requested = False
        self._reply: Reply | None = None
        self._running_tools = 0
        self._audible: deque[tuple[str, LivePart, Reply]] = deque(maxlen=16)

        self._input = RecentInput()
        self._speaking = False
        self._uncommitted: Utterance | None = None
        self._unnamed: deque[Utterance] = deque()  # We committed these, and do not yet know their ids.
        self._untranscribed: dict[str, Utterance] = {}

    @property
    def awaits_transcript(self) -> bool:
        return any(each is not self._uncommitted for each in self._unfinished_utterances())

    # From the program.

    def tell(self, *messages: ModelMessage) -> None:
        self.outbox += protocol.items(messages, self._short_ids)

    def hear(self, pcm: bytes) -> None:
        self._input.add(pcm)
        self.outbox += protocol.appends(pcm)

    def commit(self) -> None:
        if (utterance := self._uncommitted) is None:
            self._unnamed.append(utterance := self._new_utterance())
        utterance.audio = self._input.take()
        self._uncommitted, self._speaking = None, False
        self.outbox.append(protocol.COMMIT)

    def clear(self) -> None:
        self._input.take()
        self._forget_uncommitted()
        self.outbox.append(protocol.CLEAR)
        self.advance()

    def respond(self) -> None:
        self._wanted = True
        self.advance()

    def tools_done(self, results: ModelRequest) -> None:
        self._running_tools -= 1
        self.tell(results)
        self.respond()

    def advance(self) -> None:
        """Ask for the reply that is owed as soon as the floor is free, or else close the exchange."""
        run = self._run
        while run.inbox:
            run.conversation.add(message := ModelRequest([run.inbox.pop(0)]))
            self.tell(message)
            self._wanted = True
        if self._wanted or self._requested or self._reply or self._running_tools:
            if not self.busy and (most := self._limits.request_limit) is not None:
                # It is there to stop a loop of tool calls, not a long conversation.
                run.config.limits = replace(self._limits, request_limit=run.usage.requests + most)
            self.busy = True
            if self._wanted and not (self._requested or self._reply or self._speaking):
                run.config.limits.check_request(run.usage)
                self._wanted, self._requested = False, True
                self.outbox.append(protocol.RESPOND)
        elif self.busy:
            self.busy = False
            run.stream.record(RealtimeTurnCompleteEvent())

    def interrupt(
        self, played_ms: int | None = None, played_bytes: int | None = None, *, cancel: bool
    ) -> bool:
        """Cut the model's speech where the listener is. Returns whether there was anything to cut."""
        now, active = self._run.effects.now(), self._reply
        audible = [*self._audible] if played_ms is None else [*self._audible][-1:]
        cut = bool(active and not active.cut)
        if cancel and (cut or self._requested):
            self.outbox.append(protocol.CANCEL)
        for item_id, draft, reply in audible:
            if played_ms is not None:
                heard = played_ms * BYTES_PER_MS
            elif self._playback.in_use:
                heard = self._playback.heard(draft.index, played_bytes)
            else:
                heard = int((now - draft.plays_at) * BYTES_PER_SECOND)
            if reply is active or heard + UNMISSED_BYTES < draft.audio_bytes:
                cut = True
                draft.cut_at_ms = max(0, min(heard, draft.audio_bytes)) // BYTES_PER_MS
                if item_id:
                    self.outbox.append(protocol.truncate(item_id, draft.cut_at_ms))
                if reply is not active:
                    reply.store_cut()
        if active:
            active.cut = True
            for draft in active.drafts.values():
                draft.cut_at_ms = draft.cut_at_ms if draft.audio_bytes else 0
        if cut:
            self._playback.drop_before(next(self._indexes))
            self._run.stream.record(RealtimeResponseInterruptedEvent())
        self._audible.clear()
        return cut

    # From the server.

    def receive(self, frame: Frame) -> None:
        match frame.type:
            case "response.output_audio.delta":
                self._play(frame.item_id, protocol.read_audio(frame.delta))
                return
            case "response.output_audio_transcript.delta":
                self._write(frame, _SPEECH)
            case "response.output_text.delta":
                self._write(frame, _TEXT)
            case "response.function_call_arguments.delta":
                self._write(frame, None)
            case "response.output_item.added" if frame.item and frame.item.type == "function_call":
                if draft := self._draft_of(frame.item):
                    draft.start()
            case "response.output_item.done" if frame.item:
                self._end_item(frame.item)
            case "response.created":
                self._begin_reply(frame.response or Response())
            case "response.done":
                self._end_reply(frame.response or Response())
            case "error":
                self._refused(frame.error or Problem())
            case kind if "input_audio" in kind:
                self._receive_input(kind.rpartition(".")[2], frame)
        self.advance()

    def _receive_input(self, kind: str, frame: Frame) -> None:
        item_id, record = frame.item_id, self._run.stream.record
        match kind:
            case "speech_started":
                self._speaking = True
                self._input.forget_before(frame.audio_start_ms * BYTES_PER_MS)
                record(RealtimeInputSpeechStartEvent(item_id))
                if self._settings.handle_barge_in:
                    self.interrupt(cancel=not self._detection.get("interrupt_response"))
                self._utterance(item_id)
            case "speech_stopped":
                self._speaking = False
                end = frame.audio_end_ms and frame.audio_end_ms * BYTES_PER_MS
                self._utterance(item_id).audio = self._input.take(end)
                self._uncommitted = None
                record(RealtimeInputSpeechEndEvent(item_id))
                if self._detection.get("create_response") and not self._reply:
                    self._wanted, self._requested = False, True
            case "committed":
                if self._utterance(item_id) is self._uncommitted:
                    self._uncommitted = None
                if not self._settings.input_transcription_model:
                    self._transcribed(item_id)
                elif len(self._untranscribed) > MAX_UNTRANSCRIBED:
                    self._transcribed(next(iter(self._untranscribed)))
            case "delta":
                self._utterance(item_id).draft.write(protocol.read_text(frame.delta))
            case "completed" if item_id in self._untranscribed:
                self._transcribed(item_id, frame.transcript)
            case "failed" if item_id in self._untranscribed:
                problem = frame.error or Problem()
                message = self._explain(problem.message or "the speech could not be transcribed.")
                record(RealtimeInputTranscriptionErrorEvent(message, problem.type, problem.code, item_id, 0))
                self._transcribed(item_id)

    def report(self, problem: Problem) -> None:
        message = self._explain(problem.message or problem.code or "no reason was given.")
        logger.warning("%r", message)
        self._run.stream.record(RealtimeSessionErrorEvent(message, problem.type, problem.code))

    def _refused(self, problem: Problem) -> None:
        if problem.event_id == protocol.CANCEL["event_id"]:
            return  # The reply ended first.
        if problem.code == "conversation_already_has_active_response" and self._reply:
            self._wanted = True  # The server began one of its own first.
            return
        if problem.event_id == protocol.RESPOND["event_id"] or problem.type == "server_error":
            self._requested = False
        if problem.event_id == protocol.COMMIT["event_id"] and self._unnamed:
            self._unnamed.popleft().remove()
        self.report(problem)

    # The user's turns.

    def _new_utterance(self) -> Utterance:
        return Utterance(
            self._history, LivePart(next(self._indexes), SpeechPart("user"), self._run.stream.record)
        )

    def _utterance(self, item_id: str) -> Utterance:
        if item_id not in self._untranscribed:
            if self._unnamed:
                self._untranscribed[item_id] = self._unnamed.popleft()
            else:
                self._untranscribed[item_id] = self._uncommitted = self._new_utterance()
        return self._untranscribed[item_id]

    def _unfinished_utterances(self) -> list[Utterance]:
        return [*self._untranscribed.values(), *self._unnamed]

    def _transcribed(self, item_id: str, transcript: str | None = None) -> None:
        utterance = self._untranscribed.pop(item_id)
        if utterance is self._uncommitted:
            self._uncommitted = None
        utterance.draft.kept_audio = utterance.audio if self._retains("input_audio") else None
        utterance.draft.end(transcript)
        utterance.store()

    def _forget_uncommitted(self) -> None:
        if utterance := self._uncommitted:
            utterance.remove()
            self._untranscribed = {id: u for id, u in self._untranscribed.items() if u is not utterance}
        self._uncommitted, self._speaking = None, False

    def _retains(self, side: str) -> bool:
        return self._settings.audio_retention in (side, "all")

    # The model's turns.

    def _begin_reply(self, response: Response) -> None:
        self._break_off("incomplete")
        run, model = self._run, self._run.ctx.model
        empty = ModelResponse(
            [], model_name=model.model_name, provider_name=model.system, provider_response_id=response.id
        )
        self._reply, self._requested = Reply(self._history, empty, run.effects.now()), False
        run.ctx.run_step += 1
        run.stream.record(ModelCallStart(run.ctx.run_step, model.model_name))

    def _draft(self, item_id: str, part: SpeechPart | TextPart | ToolCallPart | None) -> LivePart | None:
        """None for speech that comes after a cut, which nobody is to hear."""
        reply = self._reply
        if reply is None or (reply.cut and part in (_SPEECH, _TEXT)):
            return None
        if part and item_id not in reply.drafts:
            reply.drafts[item_id] = LivePart(next(self._indexes), part, self._run.stream.record)
        return reply.drafts.get(item_id)

    def _draft_of(self, item: Item) -> LivePart | None:
        if item.type == "function_call":
            return self._draft(
                item.id, ToolCallPart(item.name or "", None, item.call_id or new_tool_call_id())
            )
        if not item.content:
            return None
        return self._draft(item.id, _SPEECH if "audio" in item.content[0].type else _TEXT)

    def _write(self, frame: Frame, part: SpeechPart | TextPart | None) -> None:
        if draft := self._draft(frame.item_id, part):
            draft.write(protocol.read_text(frame.delta))

    def _play(self, item_id: str, pcm: bytes) -> None:
        if not (pcm and self._reply and (draft := self._draft(item_id, _SPEECH))):
            return
        if not draft.audio_bytes:
            ends = (each.plays_at + each.audio_bytes / BYTES_PER_SECOND for _, each, _ in self._audible)
            draft.plays_at = max([self._run.effects.now(), *ends])
            draft.kept_audio = bytearray() if self._retains("output_audio") else None
            self._audible.append((item_id, draft, self._reply))
        draft.play(pcm)

    def _end_item(self, item: Item) -> None:
        if draft := self._draft_of(item):
            said = "".join(each.transcript or each.text or "" for each in item.content or ())
            draft.end(item.arguments or said or None)

    def _end_reply(self, response: Response) -> None:
        run, reply = self._run, self._reply
        details = response.status_details or StatusDetails()
        if response.status == "failed":
            self.report(details.error or Problem("the reply failed."))
        if reply is None:
            self._requested = False
            return
        for item in response.output or ():
            self._end_item(item)
        for draft in reply.drafts.values():
            draft.end()
        reason = "error" if response.status == "failed" else _REASONS.get(details.reason)
        if response.status == "completed":
            has_calls = any(isinstance(draft.part, ToolCallPart) for draft in reply.drafts.values())
            reason = "tool_call" if has_calls else "stop"
        usage, state = (response.usage or Usage()).counted(), _STATES.get(response.status, "complete")
        reply.store(replace(reply.message, usage=usage, finish_reason=reason, state=state))
        self._reply = None
        self.replies_done += 1

        name, provider = run.ctx.model.model_name, run.ctx.model.system
        run.usage.add(usage, name, provider)
        run.stream.record(
            ModelCallEnd(run.ctx.run_step, name, provider, usage, reason, run.effects.now() - reply.began)
        )
        run.config.limits.check_spending(run.usage)
        if reason == "tool_call":
            self._running_tools += 1
            self.calls_to_run.append(reply)

    def _break_off(self, state: MessageState) -> None:
        if reply := self._reply:
            reply.store(replace(reply.message, state=state))
            self._reply = None

    # The connection.

    def dropped(self) -> None:
        """What the old connection owed is owed again, and speech that it had not finished is sent again."""
        self._wanted |= self._requested or bool(self._reply and not self._reply.cut)
        self._requested = False
        self._break_off("incomplete")
        self._forget_uncommitted()

    def restore(self) -> bool:
        """Tell a new connection of everything so far. Returns whether nothing was lost."""
        self._wanted, self._requested = self._wanted or self._requested, False
        for utterance in self._unfinished_utterances():
            utterance.fill(ModelRequest([SpeechPart("user", None, to_wav(utterance.audio))]))
        self.outbox.clear()
        self.tell(*self._history)
        spoken = [
            p for m in self._history for p in m.parts if isinstance(p, SpeechPart) and p.speaker == "user"
        ]
        self._store_utterances(keep_audio=True)  # They may never get a transcript now.
        # The new connection knows nothing of these items, but their audio may still be playing.
        self._audible = deque((("", draft, reply) for _, draft, reply in self._audible), self._audible.maxlen)
        unsent, self._input = self._input.take(), RecentInput()
        self.hear(bytes(unsent))
        self.advance()
        return all(part.transcript or part.audio for part in spoken)

    def hang_up(self) -> None:
        self._break_off("interrupted")
        self._store_utterances(keep_audio=self._retains("input_audio"))

    def _store_utterances(self, *, keep_audio: bool) -> None:
        for utterance in self._unfinished_utterances():
            utterance.draft.kept_audio = utterance.audio if keep_audio else None
            utterance.store()
        self._untranscribed.clear()
        self._unnamed.clear()
