"""Turns what a provider says of a failure into one of our errors."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from ..exceptions import (
    AuthenticationError,
    ContentBlockedError,
    ContextTooLongError,
    ModelError,
    RateLimitError,
)

# An error inside a 200 may have only a name to go by.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "unauthenticated": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "resource_exhausted": 429,
    "api_error": 500,
    "server_error": 500,
    "internal_error": 500,
    "internal_server_error": 500,
    "unavailable": 503,
    "service_unavailable_error": 503,
    "server_is_overloaded": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
    "validationexception": 400,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "internalserverexception": 500,
    "modelstreamerrorexception": 500,
    "serviceunavailableexception": 503,
}
_TOO_LONG = (
    r"context[_ ](length|window|size|limit)|(prompt|input) (is )?too long|prompt exceeds max"
    r"|maximum (prompt|model|allowed input) length|input token count.{0,40}exceeds|too large for model"
    r"|reduce the length of the messages|model token limit|request_too_large|range of input length"
    r"|prompt token count.{0,40}exceeds|too many images|too much media|number of images"
)
_BLOCKED = r"content_filter|content_policy|bio_policy|policy_violation"
_UNPAID = r"insufficient_quota|billing_error|credit balance is too low"
_FAILED_GENERATION = "failed_generation"


def blocked(reason: str) -> ModelError:
    return ContentBlockedError(f"the provider's filter blocked the prompt or the reply ({reason}).")


def http_error(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    if status < 400:
        return ModelError(
            f"HTTP {status}: it redirects to {headers.get('location', 'nowhere')}. "
            "Your key does not follow: if you trust that address, make it the base URL.",
            status_code=status,
        )
    text = body.decode(errors="replace")
    try:
        report = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        report = re.sub(r"<[^<>]*>", " ", text)  # A gateway's page.
    error = provider_error(report, status)
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = verdict == "true"
    return error


def provider_error(report: Any, status: int | None = None) -> ModelError:
    """`report` is the provider's JSON, in any of their shapes. With no `status`, it came in the stream."""
    fields = _flatten(report)
    said = " ".join(
        str(
            fields.get("message") or fields.get("Message") or fields.get("detail") or "no reason was given"
        ).split()
    )
    codes = [fields.get(name) for name in ("code", "status_code", "status", "type")]
    names = [code.lower() for code in codes if isinstance(code, str)]
    message = f"{f'HTTP {status}' if status else 'the stream reported an error'}: {said}"
    message += "" if said.endswith((".", "!", "?")) else "."
    status = status or _implied_status(codes, names)
    kind, advice, retryable = _classify(status, " ".join(names), said.lower())
    request_id = fields.get("request_id")
    error = kind(
        f"{message} {advice}".rstrip(),
        status_code=status,
        request_id=request_id if isinstance(request_id, str) else None,
        retry_after=_retry_delay(fields.get("details")),
        retryable=retryable,
    )
    if "tool_use_failed" in names:
        vars(error)[_FAILED_GENERATION] = str(fields.get("failed_generation") or "")
    return error


def failed_generation(error: ModelError) -> str | None:
    """What the model wrote, if the error is that the provider checked its tool call and found it wrong."""
    return vars(error).get(_FAILED_GENERATION)


def _flatten(report: Any) -> dict[str, Any]:
    if isinstance(report, list) and report:
        report = report[0]
    if not isinstance(report, dict):
        return {"message": report.strip() if isinstance(report, str) else None}
    inner = report.get("error")
    fields = report | (inner if isinstance(inner, dict) else {"message": report.get("message") or inner})
    if isinstance(metadata := fields.get("metadata"), dict) and isinstance(raw := metadata.get("raw"), str):
        fields["message"] = f"{fields.get('message')}: {raw}"  # OpenRouter quotes its upstream there.
    return fields


def _implied_status(codes: list[Any], names: list[str]) -> int | None:
    for code in codes:
        if isinstance(code, int | str) and re.fullmatch("[45][0-9][0-9]", str(code)):
            return int(code)
    return next(filter(None, map(_STATUS_OF_NAME.get, names)), None)


def _classify(status: int | None, names: str, said: str) -> tuple[type[ModelError], str, bool]:
    if status == 402 or re.search(_UNPAID, f"{names} {said}"):
        return ModelError, "Waiting will not help: check the account's credit.", False
    if status == 429:
        return RateLimitError, "", True
    if re.search(_BLOCKED, names):
        return ContentBlockedError, "", False
    if status in (401, 403) or re.search(r"api key (not valid|expired)|incorrect api key", said):
        return AuthenticationError, "", False
    if status == 413 or re.search(_TOO_LONG, f"{names} {said}"):
        return ContextTooLongError, "Shorten or compact the conversation.", False
    if status == 404:
        return ModelError, "Check the model's name and the base URL.", False
    if status is None:
        return ModelError, "", bool(re.search("overloaded|try again|retry", said))
    return ModelError, "", status in (408, 409) or status >= 500


def _seconds(text: object) -> float | None:
    return float(text) if isinstance(text, str) and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after")
    if (seconds := _seconds(value)) is not None or not value:
        return seconds
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _retry_delay(details: object) -> float | None:
    """Google's hint, such as "34s"."""
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and isinstance(delay := detail.get("retryDelay"), str):
            return _seconds(delay.removesuffix("s"))
    return None
