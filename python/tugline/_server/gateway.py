"""What every request passes, whatever the model: access, limits, hang-ups, health and metrics."""

import asyncio
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Message, Receive, Scope, Send

from tugline._base.errors import Error
from tugline._server.access import Access
from tugline._server.log import say
from tugline._server.metrics import CONTENT_TYPE, Metrics
from tugline._server.responses import ApiError, json_response
from tugline._server.supervisor import Supervisor

_BODY_TIMEOUT_S = 60
# The status under which proxies log a caller that has hung up.
_HUNG_UP = 499


class Gateway:
    """An ASGI application. It answers 503 until it is given the model's routes.

    A route finds the whole body in `request.state.body`, and is cancelled if its caller hangs up.
    However it ends, the `ExitStack` in `request.state.cleanup` is then closed.
    """

    def __init__(
        self, access: Access, supervisor: Supervisor, metrics: Metrics, max_body_bytes: int
    ) -> None:
        self._access, self._supervisor, self._metrics = access, supervisor, metrics
        self._max_body_bytes = max_body_bytes
        self._health = Route("/health", self._show_health)
        self._routes = [self._health, Route("/metrics", self._show_metrics)]
        self._is_open = False

    def open(self, routes: Sequence[Route]) -> None:
        self._routes = [*self._routes, *routes]
        self._is_open = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, reply, route = time.monotonic(), _Reply(send), self._route_of(scope)
        try:
            await self._answer(route, Request(scope, receive), reply)
        except ClientDisconnect:
            reply.status = _HUNG_UP
        except (Exception, asyncio.CancelledError) as error:
            response = _response_to(error)
            if reply.status is None:
                await response(scope, receive, reply.send)
        finally:
            # The route's pattern, and never the caller's path, keeps the labels bounded.
            label = "other" if route is None else route.path_format
            self._metrics.count_request(label, reply.status or _HUNG_UP, time.monotonic() - began)

    def _route_of(self, scope: Scope) -> Route | None:
        for route in self._routes:
            match, found = route.matches(scope)
            if match is not Match.NONE:
                scope.update(found)
                return route
        return None

    async def _answer(self, route: Route | None, request: Request, reply: "_Reply") -> None:
        if route is not self._health:
            self._access.check_request(request.headers)
        if route is None and not self._is_open:
            raise ApiError(503, "the model is still loading; wait for /health")
        if route is None:
            raise ApiError(404, f"there is no route {request.scope['path'][:80]!r}")
        if request.method not in (methods := sorted(route.methods or ())):
            message = f"{route.path_format} takes {' or '.join(methods)}"
            raise HTTPException(405, message, {"Allow": ", ".join(methods)})
        request.state.body = await self._read(request)
        with ExitStack() as request.state.cleanup:
            answer = asyncio.ensure_future(route.app(request.scope, _never, reply.send))
            hang_up = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                hang_up.cancel()
                was_running = answer.cancel()
            if not was_running:
                answer.result()
            elif not reply.is_complete:
                raise ClientDisconnect

    async def _read(self, request: Request) -> bytes:
        def check(size: int) -> None:
            if size > self._max_body_bytes:
                message = f"the body has more than {self._max_body_bytes} bytes (--max-body-mb)"
                raise ApiError(413, message, code="request_too_large")

        check(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    check(len(body) + len(chunk))
                    body += chunk
        except TimeoutError:
            raise ApiError(408, f"the body has not arrived within {_BODY_TIMEOUT_S} s") from None
        return bytes(body)

    async def _show_health(self, _: Request) -> Response:
        if not self._is_open:
            return json_response({"status": "loading"}, 503)
        if not self._supervisor.is_ready:
            return json_response({"status": "restarting"}, 503)
        return json_response({"status": "ok"})

    async def _show_metrics(self, _: Request) -> Response:
        return Response(await asyncio.to_thread(self._metrics.text), media_type=CONTENT_TYPE)


class _Reply:
    """Notes how far a response has got."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None
        self.is_complete = False

    async def send(self, message: Message) -> None:
        if "status" in message:
            self.status = message["status"]
        elif not message.get("more_body"):
            self.is_complete = True
        await self._send(message)


async def _never() -> Message:
    """A route receives nothing, because the gateway reads the body and watches the connection."""
    return await asyncio.Future[Message]()


def _response_to(error: BaseException) -> Response:
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "the server is stopping, and can wait no longer").response()
    if isinstance(error, HTTPException):
        body = ApiError(error.status_code, error.detail).body()
        return json_response(body, error.status_code, error.headers)
    if isinstance(error, ApiError | Error):
        return ApiError.of(error).response()
    say("a request has failed:\n" + "".join(traceback.format_exception(error)))
    return ApiError(500, "the server has failed; its log has the cause").response()
