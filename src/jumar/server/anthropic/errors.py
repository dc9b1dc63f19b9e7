"""Failures in Anthropic's shape."""

from typing import Literal

from pydantic import BaseModel

from jumar.server.bodies import Json
from jumar.server.errors import ApiError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None


def error_body(error: ApiError, request_id: str | None = None) -> Json:
    detail: Json = {"type": _TYPES.get(error.status_code, "invalid_request_error"), "message": error.detail}
    if error.param == "thread":  # On this code, the SDK's tool runner goes on with the whole history.
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail, "request_id": request_id}
