"""Splits a stream of server-sent events into their payloads, however the bytes arrive."""

from __future__ import annotations

import re

import msgspec

from ..exceptions import ModelError

MAX_EVENT_BYTES = 128 << 20
_LINE_END = re.compile(rb"\r\n?")
_split_at_usual_events = re.compile(rb"(?m)^(?:event: (?!error).*+\n)?+data: (.*+)\n\n").split


class EventReader:
    """Event names are not reported, as every dialect repeats them in the payload."""

    __slots__ = ("_after_cr", "_pending")

    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr or 13 in chunk:
            chunk = self._with_plain_line_ends(chunk)
        if pending := self._pending:
            searched = len(pending) - 1  # Only what is new is searched, so a huge event takes linear time.
            pending += chunk
            if len(pending) > MAX_EVENT_BYTES:
                raise ModelError(f"one event of the reply is over the limit of {MAX_EVENT_BYTES >> 20} MiB.")
            if pending.find(b"\n\n", searched) < 0:
                return []
            chunk = bytes(pending)
            pending.clear()
        if not chunk.endswith(b"\n\n"):
            chunk, end, rest = chunk.rpartition(b"\n\n")
            pending += rest
            chunk += end
        pieces = _split_at_usual_events(chunk)
        if not any(pieces[::2]):
            return pieces[1::2]
        return [payload for event in chunk.split(b"\n\n") for payload in _payloads(event)]

    def close(self) -> list[bytes]:
        """A last event that lacks its blank line. It may be cut short."""
        return _payloads(bytes(self._pending)) if self._pending else []

    def _with_plain_line_ends(self, chunk: bytes) -> bytes:
        after_cr, self._after_cr = self._after_cr, chunk.endswith(b"\r") if chunk else self._after_cr
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        return _LINE_END.sub(b"\n", chunk)


def _payloads(event: bytes) -> list[bytes]:
    """Any event at all, and the errors that servers send in place of one."""
    event = event.removeprefix(b"\xef\xbb\xbf").strip()
    if event.startswith(b"{"):
        return [event]
    data, errors, named_error = [], [], False
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value)
        elif field == b"error":
            errors.append(_as_error(value))
        elif field == b"event":
            named_error = value.strip() == b"error"
    payload = b"\n".join(data).strip()
    if named_error:
        return [*errors, _as_error(payload)]
    return [*errors, payload] if payload else errors


def _as_error(report: bytes) -> bytes:
    """In the shape that every dialect reads as an error."""
    text = report.decode(errors="replace").strip()
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return msgspec.json.encode({"error": {"message": text}})
    return msgspec.json.encode(fields if "error" in fields else {"error": fields or {"message": ""}})
