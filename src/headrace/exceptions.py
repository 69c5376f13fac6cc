"""Every error that Headrace raises, and the few that your code raises to steer it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from .messages import ModelMessage, ModelResponse


class HeadraceError(Exception):
    """The base of our errors. The message is fit to show to a person."""


class UserError(HeadraceError):
    """The program or its settings are wrong."""


class StoreError(HeadraceError):
    """A session could not be read or written."""


class SessionNotFound(StoreError):
    pass


class SessionBusy(StoreError):
    """Someone else is driving the session."""


class HolderSilent(StoreError):
    """The process that drives the session did not reply in time. It may have carried out the command."""


class NotWaiting(UserError):
    """The question has had its answer, or the prompt has left the queue."""


class NotAllowed(UserError):
    """The question is for someone else to answer."""


class QueueFull(UserError):
    pass


class AgentRunError(HeadraceError):
    """A run ended without an answer."""


class UnexpectedModelBehavior(AgentRunError):
    """The model kept giving what we cannot use."""


class OutputRetriesExceeded(UnexpectedModelBehavior):
    """No answer passed validation."""


class OutputTruncated(UnexpectedModelBehavior):
    """The token limit cut a structured answer short."""


class UsageLimitExceeded(AgentRunError):
    def __init__(self, message: str, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit
        """The field of `UsageLimits` that was reached."""


class PromptBlocked(AgentRunError):
    """A hook refused the prompt."""


class RunCancelled(AgentRunError):
    def __init__(self, message: str = "The run was stopped.", messages: Sequence[ModelMessage] = ()) -> None:
        super().__init__(message)
        self._messages = messages

    def all_messages(self) -> list[ModelMessage]:
        """The history up to the stop, ready to be continued."""
        return list(self._messages)


class SessionError(AgentRunError):
    """A session's prompt failed. `__cause__` is the original error."""


class ModelError(AgentRunError):
    """A model request failed."""

    retryable = False

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.request_id = request_id
        self.retry_after = retry_after
        if retryable is not None:
            self.retryable = retryable


class AuthenticationError(ModelError):
    pass


class RateLimitError(ModelError):
    retryable = True


class ContextTooLongError(ModelError):
    pass


class ContentBlockedError(ModelError):
    """The provider's filter refused the prompt or the reply."""


class ModelConnectionError(ModelError):
    """The provider could not be reached, or fell silent."""

    retryable = True


class StreamTruncatedError(ModelError):
    """The stream ended before its finish signal."""

    retryable = True


class ReplyTooLong(ModelError):
    """The reply went on far beyond what any model can write."""


class ModelRetry(Exception):
    """Raise in a tool or validator to have the model try again. It spends the retry budget."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class ToolError(Exception):
    """Raise in a tool to tell the model that the call failed. The run goes on."""


class ToolDenied(ToolError):
    """Raise in `wrap_tool_call` to refuse a call, or give it as the answer to an approval."""

    def __init__(self, message: str = "The tool call was denied.") -> None:
        super().__init__(message)
        self.message = message


class ApprovalRequired(Exception):
    """Raise in a tool to have the call approved. It then runs again, with `ctx.tool_call_approved`."""

    def __init__(self, metadata: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.metadata = metadata


class CallDeferred(Exception):
    """Raise in a tool whose result will come from elsewhere: from the client, or from the user."""

    def __init__(
        self, metadata: dict[str, Any] | None = None, *, kind: Literal["external", "question"] = "external"
    ) -> None:
        super().__init__()
        self.metadata = metadata
        self.kind = kind


class SkipModelRequest(Exception):
    """Raise in `wrap_model_request` to answer without calling the model."""

    def __init__(self, response: ModelResponse) -> None:
        super().__init__()
        self.response = response


def loosely(name: str) -> str:
    """Without the differences that are easy to overlook in a tool's name."""
    return name.lower().replace("-", "_")


def suggestion(name: str, known: Iterable[str]) -> str:
    """For the end of a message about a name that is unknown."""
    import difflib

    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an optional feature: a missing one gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package {error.name!r}, which comes with the {extra!r} extra. "
            f'In the Headrace checkout, run: pip install ".[{extra}]"'
        ) from error
