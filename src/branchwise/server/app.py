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
from branchwise.server.feedback import take
from branchwise.server.guard import Guard, Refusal
from branchwise.server.replies import CompletionReply, Reply
from branchwise.server.responses import ResponseReply
from branchwise.server.rotation import Rotation
from branchwise.server.schemas import (
    Chat,
    Completion,
    Generation,
    Judgement,
    ResponseRequest,
    Scoring,
)
from branchwise.server.service import Piece, Running

KEEP_ALIVE_SECONDS = 5.0


def create_app(rotation: Rotation, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(rotation.follow())
        yield
        following.cancel()
        rotation.service.workers.close()

    # The interactive pages would load their scripts from another host.
    app = FastAPI(title="branchwise", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, key=key, limits=rotation.service.limits)

    async def refuse(_: Request, error: Exception) -> Response:
        refusal = _as_refusal(error)
        rotation.service.metrics.refusals.labels(refusal.status).inc()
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
        with rotation.service.held():
            running = await rotation.service.start(body, reply.id)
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
        with rotation.service.held():
            return {"object": "list", "data": await rotation.service.score(body)}

    @app.post("/v1/feedback")
    async def feedback(body: Judgement) -> Row:
        service = rotation.service
        sample = await asyncio.to_thread(take, body, service.log, service.catalogue.own.task)
        verdict = {True: "right", False: "wrong", None: "corrected"}[sample["correct"]]
        service.metrics.feedback.labels(sample.get("bundle", ""), verdict).inc()
        return {"object": "feedback"} | {key: sample[key] for key in ("id", "choice", "correct")}

    @app.get("/v1/models")
    async def models() -> Row:
        names = rotation.service.catalogue.solvers
        return {"object": "list", "data": [await model(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Row:
        method = rotation.service.catalogue.named(name).method
        about = {"object": "model", "created": 0, "owned_by": "branchwise"}
        return {"id": name, "method": method} | about

    @app.get("/health")
    async def health() -> Row:
        if fault := rotation.service.workers.fault():
            raise Refusal(503, fault)
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        registry = rotation.service.metrics.registry
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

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
