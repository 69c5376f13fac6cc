"""A prompt's attachments, as content for the model."""

from __future__ import annotations

import base64
import mimetypes
import re
from pathlib import Path
from typing import Literal, NotRequired, TypeAlias, TypedDict

from ..exceptions import UserError
from ..messages import BinaryContent, DocumentUrl, ImageUrl, UserContent


class PathAttachment(TypedDict):
    type: Literal["file", "directory"]
    path: str | Path
    displayName: NotRequired[str]


class BlobAttachment(TypedDict):
    type: Literal["blob"]
    data: str
    mimeType: str
    displayName: NotRequired[str]


Attachment: TypeAlias = PathAttachment | BlobAttachment | BinaryContent | ImageUrl | DocumentUrl

MAX_BYTES = 32 * 2**20


def load(attachment: object, cwd: Path) -> UserContent:
    match attachment:
        case BinaryContent() | ImageUrl() | DocumentUrl():
            return attachment
        case {"type": "directory", "path": path}:
            return f"The folder {cwd / path} is attached."
        case {"type": "file", "path": path}:
            return _read(cwd / path)
        case {"type": "blob", "data": str(data), "mimeType": str(media_type)}:
            try:
                return attached(None, base64.b64decode(data), media_type)
            except ValueError as error:
                raise UserError(f"A blob attachment's data must be base64: {error}") from None
    raise UserError(
        'An attachment is {"type": "file" or "directory", "path"} or {"type": "blob", "data", "mimeType"}'
    )


def _read(path: Path) -> UserContent:
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise UserError(f"Cannot attach {path}: it must be a file of at most {MAX_BYTES // 2**20} MiB")
        return attached(str(path), path.read_bytes(), mimetypes.guess_type(path)[0] or "")
    except OSError as error:
        raise UserError(f"Cannot attach {path}: {error.strerror}") from None


def attached(name: str | None, data: bytes, media_type: str) -> UserContent:
    """Text goes to the model as text, whatever its type is called."""
    media_type = media_type.partition(";")[0].strip().lower()
    if media_type == "application/pdf" or (
        media_type.startswith(("image/", "audio/")) and "svg" not in media_type
    ):
        return BinaryContent(data, media_type, name and Path(name).name)
    name = name or "a file"
    try:
        return f"Attached, {name}:\n\n" + data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UserError(f"Cannot attach {name}: it is not an image, a PDF or UTF-8 text") from None


def as_typed(content: str) -> str:
    """A stored prompt, without the text of what was attached to it."""
    return re.split(r"\n+(?:Attached, .*:\n|The folder .* is attached\.)", content, maxsplit=1)[0]
