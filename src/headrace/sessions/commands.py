"""What can be asked of a session. Being data, a command can travel to whichever process holds it."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

from msgspec import Meta

from ..capabilities.permissions import PermissionMode
from ..core.journal import Answer
from ..messages import UserContent
from ..messages.record import Record
from .driver import Mode

Id = Annotated[str, Meta(max_length=256)]


class _Posted(Record, frozen=True, forbid_unknown_fields=True):
    """The simplest commands are also what a server's callers post, and a mistyped field must not pass."""


class Send(Record, frozen=True, tag="send"):
    content: str | list[UserContent]
    mode: Mode = "enqueue"
    client_id: str | None = None
    """What the sender's own protocol calls this message."""
    key: str | None = None
    replaces: str | None = None
    """The id of a prompt to rewind to first."""
    compacts: bool = False


class Withdraw(_Posted, frozen=True, tag="withdraw"):
    message_id: Id


class Abort(_Posted, frozen=True, tag="abort"):
    pass


class Respond(Record, frozen=True, tag="respond"):
    answer: Answer
    staff: bool = True
    """Whether the sender may also answer a question that is for staff."""


class Rewind(_Posted, frozen=True, tag="rewind"):
    message_id: Id
    files: bool = False


class RewindFiles(_Posted, frozen=True, tag="rewind_files"):
    message_id: Id
    dry_run: bool = False


class Rename(_Posted, frozen=True, tag="rename"):
    title: str


class SetModel(Record, frozen=True, tag="set_model"):
    model: Any
    settings: dict[str, Any] = {}


class SetPermissionMode(Record, frozen=True, tag="set_permission_mode"):
    mode: PermissionMode


class Delete(Record, frozen=True, tag="delete"):
    pass


COMPACT = Send("/compact", compacts=True)

Command: TypeAlias = (
    Send | Withdraw | Abort | Respond | Rewind | RewindFiles | Rename | SetModel | SetPermissionMode | Delete
)
Result: TypeAlias = dict[str, Any]
