"""JSON responses, and errors in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from tugline._base.errors import ConfigError, Error

Json = dict[str, Any]

# The output is ASCII, so no character of a text can pass for the end of a line in a stream.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class ApiError(Exception):
    """Ends one request with a status. `param` names the field that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: "ApiError | Error") -> "ApiError":
        if isinstance(error, ApiError):
            return error
        return cls(400 if isinstance(error, ConfigError) else 500, str(error).partition("\n")[0])

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": str(self), "type": _TYPES.get(self.status, kind)}
        return {"error": fields | {"param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")
