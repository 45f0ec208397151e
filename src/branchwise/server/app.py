"""The routes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from branchwise.errors import InputError, ServerError
from branchwise.files import Row
from branchwise.server.guard import Guard, Refusal
from branchwise.server.replies import CompletionReply, Reply
from branchwise.server.responses import ResponseReply
from branchwise.server.schemas import Chat, Completion, Generation, ResponseRequest, Scoring
from branchwise.server.service import Piece, Running, Service

KEEP_ALIVE_SECONDS = 5.0


def create_app(service: Service, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.worker.close()

    # The interactive pages would load their scripts from another host.
    app = FastAPI(title="branchwise", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, key=key, limits=service.limits)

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

    async def generate(body: Generation, reply: Reply, request: Request) -> Response:
        running = await service.start(body)
        # With the body read, the only message still to come is that the client has left.
        leaving, answer = asyncio.ensure_future(request.receive()), running.answer
        leaving.add_done_callback(lambda _: answer.cancel())
        answer.add_done_callback(lambda _: leaving.cancel())
        if body.stream:
            return StreamingResponse(_events(reply, running), media_type="text/event-stream")
        await asyncio.wait([answer])
        if answer.cancelled():
            return Response(status_code=499)
        return JSONResponse(reply.whole(answer.result()))

    @app.post("/v1/chat/completions")
    async def chat(body: Chat, request: Request) -> Response:
        return await generate(body, CompletionReply(body), request)

    @app.post("/v1/completions")
    async def complete(body: Completion, request: Request) -> Response:
        return await generate(body, CompletionReply(body), request)

    @app.post("/v1/responses")
    async def respond(body: ResponseRequest, request: Request) -> Response:
        return await generate(body, ResponseReply(body), request)

    @app.post("/v1/score")
    async def score(body: Scoring) -> Row:
        return {"object": "list", "data": await service.score(body)}

    @app.get("/v1/models")
    async def models() -> Row:
        return {"object": "list", "data": [await model(name) for name in service.catalogue.solvers]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Row:
        method = service.catalogue.named(name).settings.method
        about = {"object": "model", "created": 0, "owned_by": "branchwise"}
        return {"id": name, "method": method} | about

    @app.get("/health")
    async def health() -> Row:
        if fault := service.worker.fault():
            raise Refusal(503, fault)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _events(reply: Reply, running: Running) -> AsyncIterator[str]:
    sent: Counter[int] = Counter()  # characters a choice
    try:
        yield reply.opening()
        while True:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    piece = await running.pieces.get()
            except TimeoutError:
                yield ": searching\n\n"
                continue
            if piece is None:
                break
            sent[piece.choice] += len(piece.text)
            yield reply.piece(piece)
        if running.answer.cancelled():
            return
        if error := running.answer.exception():
            yield reply.failure(_as_refusal(error))
            return
        answer = running.answer.result()
        for number, choice in enumerate(answer.choices):
            if rest := choice.text[sent[number] :]:
                yield reply.piece(Piece(number, rest))
        yield reply.closing(answer)
    finally:
        running.answer.cancel()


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
