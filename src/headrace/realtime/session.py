"""The voice face."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, overload

import msgspec
from msgspec.structs import replace

from ..core.capability import AbstractCapability
from ..core.config import RunConfig
from ..core.context import RunContext
from ..core.journal import Journal, mended
from ..core.loop import accept_prompt
from ..core.model import Model
from ..core.output import Output
from ..core.run import Run
from ..core.runner import Runner
from ..core.usage import RunUsage
from ..exceptions import RunCancelled, UsageLimitExceeded, UserError
from ..messages import AgentStreamEvent, ModelMessage, SpeechPart, UserContent
from ..messages.parts import user_prompt_part
from ..models.providers import split_model_name
from .call import VoiceCall
from .dialogue import Dialogue
from .model import OpenAIRealtimeModel, RealtimeModel
from .protocol import RealtimeSettings, is_readable
from .views import TranscriptUpdate, Views

# How long closing waits for the transcript of the user's last turn.
TRANSCRIPT_GRACE = 2.0


class Realtime:
    """An agent on a voice model. Each `session()` is a conversation of its own."""

    def __init__(
        self,
        config: RunConfig,
        model: RealtimeModel | str | None,
        history: Sequence[ModelMessage] = (),
        usage: RunUsage | None = None,
    ) -> None:
        self._config = config
        self._model = _realtime_model(model or config.model, config)
        self._history = history
        self._usage = usage

    @asynccontextmanager
    async def session(self, **settings: Any) -> AsyncIterator[RealtimeSession]:
        """`settings` are the fields of `RealtimeSettings`. Leaving the block hangs up."""
        shared = {
            k: v for k, v in self._config.model_settings.items() if k in RealtimeSettings.__struct_fields__
        }
        try:
            checked = msgspec.convert(shared | settings, RealtimeSettings)
        except msgspec.ValidationError as error:
            raise UserError(f"The realtime settings are wrong: {error}") from None
        session = RealtimeSession(self._config, self._model, checked, self._history, self._usage)
        async with session._runner as run:
            run.task.add_done_callback(session._call.changed.wake)
            await session._until(lambda: session._call.opened)
            yield session
            await session.close()
            await asyncio.wait([run.task])
            if not run.error_was_raised:
                session._raise_failure()


def _realtime_model(model: Model | str, config: RunConfig) -> RealtimeModel:
    if isinstance(model, RealtimeModel):
        return model
    if not isinstance(model, str):
        raise UserError(f"{model!r} is no realtime model. Name one such as 'openai:gpt-realtime'.")
    # The agent's address and key are for the provider that its own model names, if it has one.
    options = config.agent and config.agent.options
    if options and split_model_name(str(options.model or model))[0] == split_model_name(model)[0]:
        return OpenAIRealtimeModel(model, base_url=options.base_url, api_key=options.api_key)
    return OpenAIRealtimeModel(model)


class _Voice(AbstractCapability[Any]):
    """Outermost, so that all the others find the model and the session in their `ctx`."""

    def __init__(self, model: RealtimeModel, session: RealtimeSession) -> None:
        self._model = model
        self._session = session

    def get_model(self) -> Model:
        return self._model

    async def for_run(self, ctx: RunContext[Any]) -> _Voice:
        ctx.realtime_session = self._session
        return self


class RealtimeSession:
    """Iterate it for its events. Audio, in and out, is 16-bit mono PCM at 24 kHz."""

    def __init__(
        self,
        config: RunConfig,
        model: RealtimeModel,
        settings: RealtimeSettings,
        history: Sequence[ModelMessage],
        usage: RunUsage | None,
    ) -> None:
        self._views = Views()
        self._call = VoiceCall(model, settings, self._views.playback)
        config = replace(config, capabilities=[_Voice(model, self), *config.capabilities], output=Output())
        journal = Journal(mended(history))
        journal.begin_run()
        self._run = Run(config, [], journal, log=self._views, usage=usage)
        self._runner = Runner(self._run, steps=self._call.take_steps)

    # Speaking.

    async def send(
        self, content: UserContent | Sequence[UserContent], *, respond: bool | None = None
    ) -> None:
        """Text and images, as a turn of the user. By default the model replies if there is text."""
        prompt = user_prompt_part(content if isinstance(content, Sequence) else [content])
        if not isinstance(prompt.content, str) and not all(map(is_readable, prompt.content)):
            raise UserError("send() takes text, and PNG or JPEG BinaryContent. Audio goes to send_audio().")
        self._dialogue()
        await accept_prompt(self._run, prompt)
        self._dialogue().tell(self._run.conversation.messages[-1])
        if bool(prompt.text) if respond is None else respond:
            await self.create_response()
        else:
            await self._call.flush()

    async def send_audio(self, data: bytes) -> None:
        """More of what the user says. It waits while the socket is full."""
        pcm = data if type(data) is bytes else memoryview(data).tobytes()
        if pcm.startswith(b"RIFF") and pcm[8:12] == b"WAVE":
            raise UserError("send_audio() takes bare 16-bit mono PCM at 24 kHz, not a WAV file.")
        self._dialogue().hear(pcm)
        await self._call.flush()

    async def commit_audio(self) -> None:
        """Push-to-talk: the audio so far is a turn. Follow it with `create_response`."""
        self._dialogue().commit()
        await self._call.flush()

    async def clear_audio(self) -> None:
        """Forget the audio that is not yet a turn."""
        self._dialogue().clear()
        await self._call.flush()

    async def create_response(self) -> None:
        """Ask for a reply. If someone is speaking, it comes after that."""
        try:
            self._dialogue().respond()
        except UsageLimitExceeded as error:
            self._runner.error_was_raised = True
            self._call.end(error)
            raise
        await self._call.flush()

    async def interrupt(self, *, played_ms: int | None = None, played_bytes: int | None = None) -> bool:
        """Stop the model's speech, and say whether there was any.

        If you buffer audio yourself, say how much was heard: `played_ms` of the latest speech, or
        `played_bytes` of all that `stream_audio` has given.
        """
        if played_bytes is not None and (played_ms is not None or not self._views.playback.in_use):
            raise UserError("played_bytes counts what stream_audio() gave, and does not go with played_ms")
        cut = self._dialogue().interrupt(played_ms, played_bytes, cancel=True)
        await self._call.flush()
        return cut

    # Listening.

    def __aiter__(self) -> AsyncIterator[AgentStreamEvent]:
        return self._views.events(at_end=self._raise_failure)

    def stream_audio(self) -> AsyncIterator[bytes]:
        """The model's audio from now on. Play each chunk before you take the next."""
        self._views.playback.in_use = True
        return self._views.playback

    @overload
    def stream_transcripts(self, *, delta: Literal[False] = False) -> AsyncIterator[SpeechPart]: ...
    @overload
    def stream_transcripts(self, *, delta: Literal[True]) -> AsyncIterator[TranscriptUpdate]: ...
    def stream_transcripts(self, *, delta: bool = False) -> AsyncIterator[SpeechPart | TranscriptUpdate]:
        """What both sides say from now on: whole turns, or with `delta` live captions."""
        feed = self._views.captions if delta else self._views.transcripts
        feed.in_use = True
        return feed

    async def wait_for_reply(self) -> None:
        """Until the model owes nothing: its reply, any tools and the speech that follows them are over."""
        await self._until(lambda: not self._call.dialogue.busy or self._call.ended)

    def all_messages(self) -> list[ModelMessage]:
        """The history so far, which a text run or another session can continue."""
        return mended(message for message in self._run.conversation.messages if message.parts)

    def new_messages(self) -> list[ModelMessage]:
        return self.all_messages()[self._run.journal.run_start :]

    @property
    def usage(self) -> RunUsage:
        return self._run.usage

    # Ending.

    async def close(self) -> None:
        """Hang up. Tools that still run are cancelled, and the streams end after what they hold."""
        call = self._call
        self._views.stop_waiting()
        with suppress(TimeoutError):
            async with asyncio.timeout(TRANSCRIPT_GRACE):
                while not call.ending and call.dialogue.awaits_transcript:
                    await call.changed.wait()
        call.end()
        while not call.ended:
            await call.changed.wait()

    def _dialogue(self) -> Dialogue:
        if self._call.ending or not self._call.opened:
            self._raise_failure()
            raise UserError("This realtime session is not open.")
        return self._call.dialogue

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._runner.task.done() or self._call.error or condition()):
            await self._call.changed.wait()
        self._raise_failure()

    def _raise_failure(self) -> None:
        run = self._run
        aborted = RunCancelled(messages=self.all_messages()) if run.outcome == "aborted" else None
        if error := run.error or self._call.error or aborted:
            self._runner.error_was_raised = True
            raise error
