"""The routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from branchwise.errors import InputError, ServerError
from branchwise.files import Row
from branchwise.server.guard import Guard, Refusal
from branchwise.server.replies import Reply
from branchwise.server.schemas import Chat, Completion, Scoring
from branchwise.server.service import Answer, Service

KEEP_ALIVE_SECONDS = 5.0


def create_app(service: Service, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.worker.close()

    # The interactive pages would load their scripts from another host.
    app = FastAPI(title="branchwise", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, key=key, most_bytes=service.limits.request_bytes)

    async def refuse(_: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        service.refusals.labels(refusal.status).inc()
        return refusal.response()

    for kind in (
        Refusal,
        InputError,
        ServerError,
        RequestValidationError,
        HTTPException,
        Exception,
    ):
        app.add_exception_handler(kind, refuse)

    async def generate(body: Chat | Completion, request: Request) -> Response:
        search, reply = service.start(body), Reply(body)
        # With the body read, the only message still to come is that the client has left.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: search.cancel())
        search.add_done_callback(lambda _: leaving.cancel())
        if body.stream:
            return StreamingResponse(_events(reply, search), media_type="text/event-stream")
        await asyncio.wait([search])
        return (
            Response(status_code=499)
            if search.cancelled()
            else JSONResponse(reply.whole(search.result()))
        )

    @app.post("/v1/chat/completions")
    async def chat(body: Chat, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/v1/completions")
    async def complete(body: Completion, request: Request) -> Response:
        return await generate(body, request)

    @app.post("/v1/score")
    async def score(body: Scoring) -> Row:
        return {"object": "list", "data": await service.score(body)}

    @app.get("/v1/models")
    async def models() -> Row:
        model = {"id": service.name, "object": "model", "created": 0, "owned_by": "branchwise"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Row:
        if not service.worker.alive:
            raise Refusal(503, "the engine has stopped")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _events(reply: Reply, search: asyncio.Task[Answer]) -> AsyncIterator[str]:
    """A search may drop any path until it ends, so only then is there text to send."""

    def event(data: Any) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        yield event(reply.opening())
        while (await asyncio.wait([search], timeout=KEEP_ALIVE_SECONDS))[1]:
            yield ": searching\n\n"
        if search.cancelled():
            return
        if error := search.exception():
            yield f"data: {_as_refusal(error).body()}\n\n"
        else:
            yield "".join(map(event, reply.chunks(search.result()))) + "data: [DONE]\n\n"
    finally:
        search.cancel()


def _as_refusal(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError():
            return Refusal(400, str(error))
        case ServerError():
            return Refusal(502, "the policy's server failed")
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case RequestValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"][1:]))
            message = first["msg"].removeprefix("Value error, ")
            return Refusal(400, f"{param}: {message}" if param else message, param=param or None)
    return Refusal(500, "the search failed; the server's log says why")
