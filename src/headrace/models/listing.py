"""Reads a provider's list of models."""

from __future__ import annotations

from typing import Any

import msgspec

from ..exceptions import ModelError
from ..messages.record import Record


class ModelInfo(Record, frozen=True):
    id: str
    """`provider:name`, ready to be passed as `model`."""
    name: str
    capabilities: dict[str, Any] = {}
    """What the provider says of the model, in its own words, plus `context_window` if it gives one."""


class _Page(msgspec.Struct):
    data: list[dict[str, Any]] | None = None
    models: list[dict[str, Any]] | None = None


_WINDOW_FIELDS = (
    "context_window",
    "context_length",
    "max_context_length",
    "max_model_len",
    "max_input_tokens",
    "inputTokenLimit",
)


def read_models(provider: str, body: bytes) -> list[ModelInfo]:
    try:
        page = msgspec.json.decode(body, type=_Page)
    except (ValueError, RecursionError):
        raise ModelError("the reply is not a list of models. Check the base URL.") from None
    return [_info(provider, entry) for entry in page.data or page.models or ()]


def _info(provider: str, entry: dict[str, Any]) -> ModelInfo:
    name = str(entry.get("id") or str(entry.get("name")).removeprefix("models/"))
    stated = entry.get("capabilities")
    capabilities = dict(stated) if isinstance(stated, dict) else {}
    if window := next(filter(None, map(entry.get, _WINDOW_FIELDS)), None):
        capabilities["context_window"] = window
    title = entry.get("display_name") or entry.get("displayName") or entry.get("name") or name
    return ModelInfo(f"{provider}:{name}", str(title), capabilities)
