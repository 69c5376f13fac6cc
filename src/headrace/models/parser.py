"""What every dialect's parser shares: from bytes to decoded events, and how a stream ends."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import msgspec

from ..core.response_writer import ResponseWriter
from ..exceptions import ModelError, StreamTruncatedError
from ..messages.parts import too_deep
from .rules import ModelRules
from .sse import EventReader

EventT = TypeVar("EventT")

MAX_DEPTH = 128
_TOO_DEEP = f"the reply holds JSON nested more than {MAX_DEPTH} levels deep."
_ESCAPE = rb"(?i)\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)"  # The group is half of a surrogate pair.


class Wire(msgspec.Struct, gc=False):
    """A provider's JSON, with only the fields that we use."""


class Billed(Wire):
    """What gateways add to the usage of OpenAI's APIs."""

    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None

    def dollars(self) -> float | None:
        """With your own key upstream, OpenRouter's `cost` is only its fee."""
        if _is_amount(self.cost_in_usd_ticks) and self.cost_in_usd_ticks:
            return float(self.cost_in_usd_ticks / 1e10)
        amounts = [self.cost]
        if self.is_byok:
            details = self.cost_details if isinstance(self.cost_details, dict) else {}
            amounts.append(details.get("upstream_inference_cost"))
        return float(sum(amounts)) if all(map(_is_amount, amounts)) else None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e18


def opaque(value: EventT) -> EventT:
    """Free-form JSON that is to stay in the history, which must be able to copy and store it."""
    if too_deep(value, MAX_DEPTH):
        raise ModelError(_TOO_DEEP)
    return value


def to_json(value: object) -> str:
    return msgspec.json.encode(opaque(value)).decode()


class Reader(Protocol):
    """Splits a body into the payloads of its events."""

    def feed(self, chunk: bytes) -> list[bytes]: ...

    def close(self) -> list[bytes]: ...


class Parser(ABC, Generic[EventT]):
    """Feeds a `ResponseWriter`, with no I/O. Any bytes give events or a `ModelError`."""

    decoder: ClassVar[msgspec.json.Decoder[Any]]
    reader: ClassVar[type[Reader]] = EventReader

    def __init__(self, writer: ResponseWriter, issuer: str, rules: ModelRules) -> None:
        self.writer = writer
        self.issuer = issuer
        self.rules = rules
        self.over = False
        """The end marker has come, so the rest of the body does not matter."""
        self.refusal: ModelError | None = None
        """Raised at the end, once the usage is known."""
        self.keep_alives = 0
        """How many events of the latest read said nothing."""
        self._reader = self.reader()
        self._high_surrogate = b""

    @abstractmethod
    def handle(self, event: EventT) -> None: ...

    def done(self) -> None:
        """`[DONE]` has come. Gateways add it to any dialect, so it says nothing of the answer."""

    def conclude(self) -> None:
        """Write what was held back until the end."""

    def details(self, **fields: Any) -> dict[str, Any]:
        """A part's `provider_details`, marked so that they go back only to where they came from."""
        return {"issuer": self.issuer, **opaque(fields)}

    def add_details(self, key: Hashable, **fields: Any) -> None:
        earlier = getattr(self.writer.part(key), "provider_details", None) or {}
        self.writer.update(key, provider_details=earlier | self.details(**fields))

    def feed(self, chunk: bytes) -> bool:
        """Whether the chunk held more than keep-alives."""
        self.keep_alives = 0
        self._handle_all(payloads := self._reader.feed(chunk))
        if payloads:
            return len(payloads) > self.keep_alives
        return not chunk[-1:].isspace()  # A large event is on its way, unless that was a whole comment.

    def recover(self, error: ModelError) -> bool:
        """Finish the reply in spite of the error, if that is only the model's own mistake."""
        return False

    def close(self, failure: ModelError | None = None) -> None:
        """The body has ended, early if there is a `failure`."""
        self._handle_all(self._reader.close(), may_be_cut=True)
        if self.refusal:
            raise self.refusal
        if self.writer.finish_reason is None:
            raise failure or StreamTruncatedError("the stream ended before the reply was finished.")
        self.conclude()

    def _handle_all(self, payloads: list[bytes], may_be_cut: bool = False) -> None:
        decode: Callable[[bytes], EventT] = self.decoder.decode
        try:
            for payload in payloads:
                if self.over:
                    return
                try:
                    event = decode(payload)
                except ValueError:
                    if (payload := payload.strip()) == b"[DONE]":
                        self.done()
                    if payload in (b"[DONE]", b"", b"null"):
                        self.keep_alives += 1
                        continue
                    event = decode(self._repaired(payload))
                self.handle(event)
        except RecursionError:
            raise ModelError(_TOO_DEEP) from None
        except ValueError as error:
            if not may_be_cut or isinstance(error, msgspec.ValidationError):
                raise ModelError(f"the reply holds an event that cannot be read: {error}.") from None

    def _repaired(self, payload: bytes) -> bytes:
        """With valid Unicode. Some servers cut an emoji's surrogate pair in two, between events."""
        payload = payload.decode(errors="replace").encode()
        earlier, self._high_surrogate = self._high_surrogate, b""

        def mend(match: re.Match[bytes]) -> bytes:
            if not match[1]:
                return match[0]
            if match[1][2] in b"89abAB":
                if payload.startswith(b'"', match.end()):
                    self._high_surrogate = match[0]
                    return b""
            elif earlier and payload.endswith(b'"', 0, match.start()):
                return earlier + match[0]
            return rb"\ufffd"

        return re.sub(_ESCAPE, mend, payload)
