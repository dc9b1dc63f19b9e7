"""Every failure as a status and a body in OpenAI's shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from jumar.config.declarations import brief
from jumar.errors import EngineError, NonFiniteError, RequestError
from jumar.frontend.inputs import PromptTooLongError
from jumar.replicas.quarantine import FatalRequestError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(HTTPException):
    """A failure with its HTTP status. `param` names the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message if not param or param in message else f"{param}: {message}", headers)
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        status = self.status_code
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        detail = ErrorDetail.model_construct(message=self.detail, type=kind, param=self.param, code=self.code)
        return {"error": dict(detail)}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _invalid_body(error.errors())
        case RequestError():
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            return ApiError(400, str(error), error.field, code)
        case FatalRequestError():  # OpenAI's clients would otherwise send it again
            return ApiError(500, str(error), code="fatal_request", headers={"X-Should-Retry": "false"})
        case NonFiniteError():
            return ApiError(500, str(error), code="non_finite_output", headers={"X-Should-Retry": "false"})
        case EngineError():
            return ApiError(503, str(error))
    return ApiError(500, "The server failed on this request; its log says why.")


def _invalid_body(problems: Sequence[Any]) -> ApiError:
    problem = problems[0]
    _, *place = problem["loc"]
    if not place:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)[1:]
    if problem["type"] == "missing":
        return ApiError(400, f"{path} is required", place[0])
    return ApiError(400, f"{path}: {problem['msg']}, got {brief(problem['input'])}", place[0])
