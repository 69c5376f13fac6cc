"""Events as plain data. A run of deltas is one list of its chunks, so a token costs little but its text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import Any

import msgspec

from .. import messages as m
from ..messages.events import Event
from ..messages.parts import unshared
from ..messages.record import to_plain

_DELTAS: dict[str, Any] = {
    "text": m.TextPartDelta,
    "thinking": m.ThinkingPartDelta,
    "args": lambda chunk: m.ToolCallPartDelta(None, chunk),
}


class _Foreign(m.CustomEvent):
    """A custom event whose class cannot be found by name here."""

    def __init__(self, payload: Any) -> None:
        self.payload = payload

    def to_payload(self) -> Any:
        return self.payload


def _chunk(delta: m.ModelResponsePartDelta) -> tuple[str, str | None]:
    """The kind and text of a delta that has nothing else to it."""
    if type(delta) is m.TextPartDelta:
        return "text", delta.content_delta
    if type(delta) is m.ThinkingPartDelta and not delta.signature_delta:
        return "thinking", delta.content_delta
    if type(delta) is m.ToolCallPartDelta and not (delta.tool_name_delta or delta.tool_call_id):
        return "args", delta.args_delta
    return "", None


def pack(events: Iterable[m.LogEvent], parts: Sequence[m.ModelResponsePart] = ()) -> list[Any]:
    """`parts` are those of a response that is kept beside the events, and so need not be kept twice."""
    packed: list[Any] = []
    run: object = None
    for event in events:
        if type(event) is m.PartDeltaEvent and (found := _chunk(event.delta))[1] is not None:
            if run != (run := (found[0], event.index, event.origin)):
                packed.append(["deltas", found[0], event.index, msgspec.to_builtins(event.origin), []])
            packed[-1][-1].append(found[1])
            continue
        run = None
        if type(event) is m.PartEndEvent and event.part in parts[event.index : event.index + 1]:
            packed.append(["end", event.index, event.next_part_kind, msgspec.to_builtins(event.origin)])
        elif isinstance(event, m.SubagentEvent | m.SubagentLifecycle):
            _pack_child(event, packed)
        elif isinstance(event, m.CustomEvent):
            packed.append(_pack_custom(event))
        else:
            packed.append(msgspec.to_builtins(event, enc_hook=to_plain))
    return [[*item[:3], pack(item[3])] if _is_child(item) else item for item in packed]


def _is_child(item: Any) -> bool:
    return type(item) is list and item[0] == "child"


def _pack_child(event: m.SubagentEvent | m.SubagentLifecycle, packed: list[Any]) -> None:
    if not (packed and _is_child(packed[-1]) and packed[-1][1] == event.agent_id):
        packed.append(["child", event.agent_id, event.parent_tool_use_id, []])
    packed[-1][3].append(event.event)


def _pack_custom(event: m.CustomEvent) -> list[Any]:
    stamp = {"name": event.name, "tool_call_id": event.tool_call_id, "tool_name": event.tool_name}
    kind = type(event)
    return [
        "custom",
        kind.__module__,
        kind.__qualname__,
        to_plain(event),
        to_plain(event.to_payload()),
        stamp,
    ]


def unpack(packed: Iterable[Any], parts: Sequence[m.ModelResponsePart] = ()) -> list[Any]:
    events: list[Any] = []
    for item in packed:
        match item:
            case ["deltas", kind, index, origin, chunks]:
                delta, origin = _DELTAS[kind], _origin(origin)
                events += [m.PartDeltaEvent(index, delta(chunk), origin) for chunk in chunks]
            case ["end", index, next_kind, origin]:
                events.append(m.PartEndEvent(index, unshared(parts[index]), next_kind, _origin(origin)))
            case ["child", agent_id, call_id, inner]:
                for event in unpack(inner):
                    wrapper = m.SubagentLifecycle if isinstance(event, m.LifecycleEvent) else m.SubagentEvent
                    events.append(wrapper(agent_id, call_id, event))
            case ["custom", module, name, fields, payload, stamp]:
                events.append(event := _custom(module, name, fields) or _Foreign(payload))
                vars(event).update(
                    {key: value for key, value in stamp.items() if getattr(event, key) != value}
                )
            case _:
                events.append(msgspec.convert(item, _event_class(item["event_kind"])))
    return events


def _origin(plain: object) -> m.EventOrigin | None:
    return None if plain is None else msgspec.convert(plain, m.EventOrigin)


def _custom(module: str, name: str, fields: object) -> Any:
    """Nothing is imported, and nothing but a `CustomEvent` is built, whatever the history says."""
    from pydantic import PydanticUserError, TypeAdapter

    # Temporal's sandbox has the program's main module under a name of its own.
    for owner in (sys.modules.get(f"__temporal_{module.removeprefix('__')}"), sys.modules.get(module)):
        kind: Any = reduce(lambda outer, inner: getattr(outer, inner, None), name.split("."), owner)
        if isinstance(kind, type) and issubclass(kind, m.CustomEvent):
            try:
                return TypeAdapter(kind).validate_python(fields)
            except (ValueError, PydanticUserError):
                break
    return None


@cache
def _event_class(tag: str) -> type[Event]:
    classes: list[type[Event]] = [Event]
    for each in classes:
        classes += each.__subclasses__()
    return next(each for each in classes if each.__struct_config__.tag == tag)
