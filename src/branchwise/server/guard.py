"""What is refused before a route sees it, and OpenAI's shape for errors."""

import asyncio
import hmac
import json
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from branchwise.server.limits import Limits

LOOPBACK = ("127.0.0.1", "localhost", "::1")
OPEN_PATHS = ("/health",)
SECONDS_FOR_A_BODY = 30.0


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> str:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})

    def response(self) -> Response:
        headers = {
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
            504: {"X-Should-Retry": "false"},  # or OpenAI's client would ask twice more
        }
        return Response(self.body(), self.status, headers.get(self.status), "application/json")


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, limits: Limits) -> None:
        self._app, self._key, self._most_bytes = app, key, limits.request_bytes
        self._seconds = min(SECONDS_FOR_A_BODY, limits.seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            self._admit(Headers(scope=scope))
            async with asyncio.timeout(self._seconds):
                unread = [await self._whole_body(receive)]
        except TimeoutError:
            late = Refusal(408, f"the body did not arrive within {self._seconds:g} seconds")
            return await late.response()(scope, receive, send)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _admit(self, headers: Headers) -> None:
        if self._key:
            given = headers.get("authorization", "").encode()
            if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
                raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")
        # Without a key, a web page could reach the server by pointing its own name at loopback.
        elif _hostname(headers.get("host", "")) not in LOOPBACK:
            raise Refusal(403, "without an API key, only requests to localhost are served")

    async def _whole_body(self, receive: Receive) -> Message:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._most_bytes:
                raise Refusal(413, f"the request is over {self._most_bytes} bytes")
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
