"""The HTTP routes. They check a request, and send it to the replica that has its image."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from volcano_ray.core.chat import Conversation, Turn
from volcano_ray.core.method import Mode
from volcano_ray.core.sample import Sample
from volcano_ray.methods import CHECK
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runtime.grouping import image_key
from volcano_ray.runtime.served import MODEL_DEPLOYMENT, Served
from volcano_ray.serve.completions import CompletionWriter
from volcano_ray.serve.errors import RETRY_SECONDS, ApiError
from volcano_ray.serve.gate import Gate, read_body
from volcano_ray.serve.images import read_images
from volcano_ray.serve.loopback import keep_port_local
from volcano_ray.serve.model import Asked
from volcano_ray.serve.modes import Modes
from volcano_ray.serve.page import chat_page
from volcano_ray.serve.protocol import ChatRequest, CheckRequest
from volcano_ray.serve.replies import Part
from volcano_ray.serve.responses import ResponseRequest, ResponseWriter
from volcano_ray.serve.settings import ServeSettings

type Writer = CompletionWriter | ResponseWriter


class Api:
    def __init__(
        self,
        model: DeploymentHandle,
        served: Served,
        modes: Modes,
        settings: ServeSettings,
        gate: Gate,
    ) -> None:
        keep_port_local()
        self._model, self._served, self._modes = model, served, modes
        self._settings, self._gate = settings, gate
        self._name, self._started = serve.get_replica_context().app_name, int(time.time())
        self.page = chat_page()

    async def describe(self) -> Served:
        """Tells a batch job which model is served. It wakes no replica."""
        return self._served

    async def health(self) -> Response:
        status = (await asyncio.to_thread(serve.status)).applications[self._name]
        states: Any = status.deployments[MODEL_DEPLOYMENT].replica_states
        running = states.get("RUNNING", 0)
        if not running and self._settings.min_replicas != 0:
            raise ApiError(503, "no replica is running", "no_replica")
        return _json({"status": "ok", "replicas": running})

    async def models(self, request: Request, name: str | None = None) -> Response:
        self._gate.admit(request)
        about = {"object": "model", "created": self._started, "owned_by": "volcano-ray"}
        about["checkpoint"] = self._served.model.model
        if name:
            return _json(self._modes.described(self._modes.named(name)) | about)
        listed = [self._modes.described(mode) | about for mode in self._modes.listed()]
        return _json({"object": "list", "data": listed})

    async def chat(self, request: Request) -> Response:
        self._gate.admit(request)
        body = ChatRequest.read(await read_body(request))
        mode = self._modes.named(body.model)
        return await self._generate(body, mode, CompletionWriter(mode.name, body.n))

    async def respond(self, request: Request) -> Response:
        self._gate.admit(request)
        body = ResponseRequest.read(await read_body(request))
        mode = self._modes.named(body.model)
        try:
            return await self._generate(body.as_chat(), mode, ResponseWriter(body, mode.name))
        except ApiError as error:
            own_names = {"messages": "input", "response_format": "text.format"}
            raise replace(error, param=own_names.get(error.param or "", error.param)) from None

    async def _generate(self, body: ChatRequest, mode: Mode, writer: Writer) -> Response:
        def settings() -> MethodSettings:
            return self._modes.settings(mode, *body.settings(mode))

        is_plain = body.response_format.type == "text"  # a large schema takes long to check
        method = settings() if is_plain else await asyncio.to_thread(settings)
        sample = Sample.from_row("", body.model_dump(include={"messages"}, exclude_none=True))
        if sample.error:
            raise ApiError(400, sample.error, "invalid_value", "messages")
        images = await read_images(list(map(str, sample.images)), self._settings.allow_image_host)
        asked = Asked(
            chat=sample.conversation(lambda url: images[str(url)]),
            method=method,
            choices=body.n,
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            logprobs=body.top_logprobs if body.logprobs else None,
            with_usage=body.stream_options.include_usage,
        )
        # By the first image, or else the first message, which later turns repeat.
        first = asked.chat.images[:1]
        key = first[0].digest if first else image_key(Sample("", sample.messages[:1]))
        model: Any = self._model.options(session_id=key, stream=body.stream)
        with _as_api_errors():
            if not body.stream:
                return _json(writer.whole(_checked(await model.complete.remote(asked))))
            batches = model.stream.remote(asked)
            opening = _checked(await anext(batches))  # so that a refusal has its own HTTP status
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        events = _events(writer, opening, batches)
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)

    async def check(self, request: Request) -> Response:
        self._gate.admit(request)
        body = CheckRequest.read(await read_body(request))
        method = self._modes.settings(CHECK, {"json_schema": None}, body.model_extra or {})
        try:
            images = await read_images([body.image], self._settings.allow_image_host)
        except ApiError as error:
            raise replace(error, param="image") from None
        chat = Conversation((Turn("user", body.text, (images[body.image],)),))
        model: Any = self._model.options(session_id=chat.images[0].digest)
        with _as_api_errors():
            part = _checked(await model.complete.remote(Asked(chat=chat, method=method)))
        return _json({"answer": part["choices"][0]["message"]["content"], "trace": part["trace"]})


async def _events(writer: Writer, opening: list[Part], batches: Any) -> AsyncIterator[str]:
    def lines(parts: list[Part]) -> str:
        return "".join(line for part in parts for line in writer.on_the_way(part))

    try:
        yield "".join(writer.opening()) + lines(opening)
        with _as_api_errors():
            async for batch in batches:
                yield lines(_checked(batch))
        yield "".join(writer.ending())
    except ApiError as error:
        yield "".join(writer.failure(error))
    except asyncio.CancelledError, GeneratorExit:
        batches.cancel()
        raise


def _checked(result: Any) -> Any:
    if isinstance(result, ApiError):
        raise result
    return result


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except BackPressureError as error:
        raise ApiError(429, "the queue is full: try again", "queue_full") from error
    except (RayError, RayServeException) as error:
        raise ApiError(503, "the replica stopped: try again", "replica_failed") from error


def _json(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def routes() -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load outside scripts

    def api() -> Any:
        return serve.get_replica_context().servable_object

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(api().page, headers={"X-Frame-Options": "DENY"})

    @app.get("/health")
    async def health() -> Response:
        return await api().health()

    @app.get("/v1/models")
    @app.get("/v1/models/{name:path}")
    async def models(request: Request) -> Response:
        return await api().models(request, request.path_params.get("name"))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await api().chat(request)

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await api().respond(request)

    @app.post("/v1/check")
    async def check(request: Request) -> Response:
        return await api().check(request)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        retry = {"Retry-After": str(RETRY_SECONDS)} if error.status in (429, 503) else None
        return _json(error.body(), error.status, retry)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, ApiError(error.status_code, error.detail))

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> Response:
        return await refuse(request, ApiError(500, f"the server failed: {type(error).__name__}"))

    return app
