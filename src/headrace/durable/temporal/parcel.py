"""A job on its way from a workflow to an activity, which may be on another machine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.structs import replace
from pydantic import PydanticUserError, TypeAdapter

from ...exceptions import UserError
from ...messages.record import Record, to_plain
from ..jobs import Job
from ..packing import pack, unpack

if TYPE_CHECKING:
    from ...faces.agent import Agent

JOB, PIECE, ANSWER = "headrace.job", "headrace.piece", "headrace.answer"

# Temporal refuses a payload of 2 MB, and warns of one above 512 KiB.
PAGE = 500_000


class Parcel(Record, frozen=True):
    job: Job
    model: int | str
    """A name, or a place among the known models."""
    deps: bytes | None
    """None for the agent's own."""

    def encode(self) -> bytes:
        packed = replace(self, job=replace(self.job, backlog=pack(self.job.backlog)))
        return msgspec.json.encode(packed, enc_hook=to_plain)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        packed = msgspec.json.decode(data, type=cls)
        return replace(packed, job=replace(packed.job, backlog=unpack(packed.job.backlog)))


def encode_deps(agent: Agent[Any, Any], deps: object) -> bytes | None:
    if deps is agent.config.deps:
        return None
    try:
        data = TypeAdapter(agent.deps_type or Any).dump_json(deps, warnings=False)
        if decode_deps(agent, data) == deps:
            return data
    except (ValueError, PydanticUserError):
        pass
    raise UserError(
        f"A {type(deps).__name__} as `deps` would not reach Temporal's activities unchanged. Use plain JSON "
        "data, or give the Agent a deps_type that Pydantic can write and read back. Something that only a "
        "worker has, such as a connection pool, goes in Agent(deps=...)."
    )


def decode_deps(agent: Agent[Any, Any], data: bytes | None) -> Any:
    return agent.config.deps if data is None else TypeAdapter(agent.deps_type or Any).validate_json(data)
