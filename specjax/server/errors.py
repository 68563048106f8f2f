"""Errors, as the OpenAI API reports them."""

import logging
from typing import Any

from specjax.errors import SpecjaxError, cause_of

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Refusal(SpecjaxError):
    """A mistake with another status than 400, or with the field that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def report(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. What is not the client's mistake goes to the log."""
    status, message = getattr(error, "status", 400), str(error)
    if not isinstance(error, SpecjaxError):
        logger.error("A request failed: %s", cause_of(error) or repr(error))
        status, message = 500, "The server failed to answer. Its log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    field = getattr(error, "field", None)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": None}}
