"""What a caller can ask of a session. Nothing else that a caller sends reaches the agent."""

from __future__ import annotations

import logging
from typing import Literal, TypeAlias

import msgspec

from ..exceptions import HeadraceError, SessionBusy, SessionNotFound, StoreError
from ..messages import BinaryContent, UserContent

logger = logging.getLogger("headrace.server")


class Refusal(HeadraceError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @staticmethod
    def of(error: Exception) -> Refusal:
        """What the caller may know of an error. The rest goes to the log."""
        match error:
            case Refusal():
                return error
            case SessionNotFound():
                return Refusal(404, "There is no such session.")
            case SessionBusy():
                return Refusal(409, str(error))
            case StoreError():
                logger.error("%s", error)
                return Refusal(503, "The session store failed. The server's log says why.")
        logger.error("A request failed", exc_info=error)
        return Refusal(500, "The server failed. Its log says why.")


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A caller who sends `cwd` or `model` is told that it has no effect."""


class Attachment(Strict):
    media_type: str
    data: bytes


class Send(Strict, tag="message"):
    prompt: str
    mode: Literal["enqueue", "immediate"] = "enqueue"
    attachments: list[Attachment] = []

    def __post_init__(self) -> None:
        if not (self.prompt.strip() or self.attachments):
            raise Refusal(400, "The prompt is empty.")

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(len(each.data) for each in self.attachments)

    @property
    def content(self) -> str | list[UserContent]:
        files = [BinaryContent(data=each.data, media_type=each.media_type) for each in self.attachments]
        return [*filter(None, [self.prompt]), *files] if files else self.prompt


class Abort(Strict, tag="abort"):
    pass


class Answer(Strict, tag="permission"):
    behavior: Literal["allow", "deny"]
    request_id: str = ""
    message: str = ""
    """What the model is told of a denial."""
    for_session: bool = False


class Delete(Strict, tag="delete"):
    pass


Command: TypeAlias = Send | Abort | Answer | Delete
Result: TypeAlias = dict[str, str]
