"""A Generator on any OpenAI-compatible endpoint."""

import asyncio
import base64
import io
import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any

import openai

from volcano_ray.backends.credentials import Credentials, Role
from volcano_ray.core import thinking
from volcano_ray.core.chat import Completion, Conversation, Finish, Image, Request, Sampling
from volcano_ray.core.errors import EmptyReply, InputError, NoScores, SampleError, VolcanoError
from volcano_ray.core.images import decode
from volcano_ray.core.settings import ModelSettings

MAX_IMAGE_SIDE = 2048
_TRIES_WHEN_EMPTY = 3
_ALTERNATIVES = 5  # some servers give no more
_LEAST_SEEN = 0.5  # of the probability: with less, the unseen tokens could decide
_REFUSALS = (400, 403, 422, 501)
_SAMPLING, _NOT_SUPPORTED = {"temperature", "top_p"}, ("unsupported_parameter", "unsupported_value")


class Endpoint:
    """A Generator that calls an OpenAI-compatible server.

    The openai client retries 429s, server errors and time-outs; empty replies are ours.
    """

    def __init__(
        self,
        settings: ModelSettings,
        *,
        role: Role = "endpoint",
        timeout: float = 180,
        retries: int = 5,
    ) -> None:
        self._model, self._endpoint = str(settings.model), settings.endpoint
        self._credentials = Credentials(role, str(settings.endpoint))
        self._key = self._credentials.key
        key = self._key or "none"  # the client insists on one, and local servers do not
        self._client = openai.OpenAI(
            base_url=settings.endpoint,
            api_key=key,
            default_headers=_without(self._credentials.withheld_headers(), key),
            timeout=timeout,
            max_retries=retries,
        )
        self._threads = ThreadPoolExecutor(settings.concurrency, "endpoint")
        self._data_url = lru_cache(maxsize=2 * settings.concurrency)(_data_url)
        # A judge or a teacher may reason at any length before its reply.
        self._cap_parameter, self._is_capped = "max_tokens", role == "endpoint"
        self._takes_sampling = self._gives_scores = True
        self._fault: VolcanoError | None = None

    async def generate(self, request: Request) -> Completion:
        if request.blend is not None:
            raise InputError("an endpoint gives no logits to blend")
        if any(image.distortion for image in request.contexts[0].images):
            raise InputError("an endpoint takes no distortion of normalised pixels")
        if request.sampling.stop or request.sampling.logprobs is not None:
            raise InputError("`stop` and `logprobs` are for a local model")
        work = self._score if request.continuations else self._complete
        return await asyncio.wrap_future(self._threads.submit(work, request))

    def _score(self, request: Request) -> Completion:
        """Scores continuations from the log-probabilities of a greedy reply.

        Sees only the likeliest tokens along the greedy reply. The rest get minus infinity.
        """
        if not self._gives_scores:
            raise NoScores("the endpoint gives no log-probabilities")
        greedy = Sampling(max_new_tokens=max(map(len, request.continuations)))
        reply = self._call(replace(request, sampling=greedy))
        choices = getattr(reply, "choices", None)
        if not (choices and choices[0].logprobs and (steps := choices[0].logprobs.content)):
            self._gives_scores &= not (choices and choices[0].message.content)
            raise NoScores("the endpoint gave no log-probabilities")
        scores = _scores(steps, request.continuations)
        if sum(map(math.exp, scores)) < _LEAST_SEEN:
            raise NoScores("the endpoint's reply was none of the continuations")
        return Completion("", "stop", *_usage(reply), scores=scores)

    def _complete(self, request: Request) -> Completion:
        for _ in range(_TRIES_WHEN_EMPTY):
            reply = self._call(request)
            choices = getattr(reply, "choices", None)
            message = choices[0].message if choices else None
            if message and message.content and message.content.strip():
                finish: Finish = "length" if reply.choices[0].finish_reason == "length" else "stop"
                thought, text = thinking.split(message.content)
                return Completion(text.strip(), finish, *_usage(reply), thinking=thought)
            if choices and choices[0].finish_reason == "length":  # again, it would only cost more
                cap = f"{request.sampling.max_new_tokens:,}" if self._is_capped else "its"
                raise SampleError(f"the endpoint's model used all {cap} tokens before it answered")
        raise EmptyReply(f"the endpoint gave an empty reply {_TRIES_WHEN_EMPTY} times")

    def _call(self, request: Request) -> Any:
        if self._fault:  # so that the calls still queued send nothing
            raise self._fault
        sampling, cap_parameter = request.sampling, self._cap_parameter
        options = _constraints(sampling)
        if self._is_capped:
            options[cap_parameter] = sampling.max_new_tokens
        if self._takes_sampling:
            options["temperature"] = sampling.temperature
            if sampling.temperature:
                options |= {"top_p": sampling.top_p, "seed": sampling.seed}
        if request.continuations:
            options |= {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        try:
            return self._client.chat.completions.create(
                model=self._model,
                messages=self._messages(request.contexts[0]),
                **options,
            )
        except ValueError:  # a body that is not JSON
            return None
        except openai.APIError as error:
            # Most servers know only `max_tokens`; OpenAI's newer models refuse it by name.
            if error.param == cap_parameter == "max_tokens" and "completion" in error.message:
                self._cap_parameter = "max_completion_tokens"
                return self._call(request)
            # Its reasoning models take no sampling settings.
            if error.param in options.keys() & _SAMPLING and error.code in _NOT_SUPPORTED:
                if self._takes_sampling:
                    self._takes_sampling = False
                    logging.getLogger(__name__).warning(
                        "%s takes no temperature, so its replies will vary.", self._model
                    )
                return self._call(request)
            failure = self._explain(error)
            # Servers refuse `logprobs` in many words. Any other cause will show again without it.
            if request.continuations and getattr(error, "status_code", None) in _REFUSALS:
                self._gives_scores &= "logprob" not in error.message.lower()
                failure = NoScores("the endpoint refused to give log-probabilities")
        if not isinstance(failure, SampleError):
            self._fault = failure
        raise failure  # outside the handler: the original may quote the key

    def _explain(self, error: openai.APIError) -> VolcanoError:
        said = error.message.replace(self._key, "[key]") if self._key else error.message
        said = said[:500]
        match error:
            case openai.AuthenticationError() | openai.PermissionDeniedError():
                return InputError(self._credentials.refusal(error.status_code))
            case openai.NotFoundError():
                return InputError(f"{self._endpoint} has no model {self._model!r}: {said}")
            case openai.RateLimitError() if "insufficient_quota" in (error.code, error.type):
                return VolcanoError(f"the account at {self._endpoint} has no quota left: {said}")
            case openai.APITimeoutError():
                return SampleError("the endpoint timed out on every try")
            case openai.APIConnectionError():
                return VolcanoError(f"cannot connect to {self._endpoint}")
        return SampleError(f"the endpoint failed: {said}")

    def _messages(self, chat: Conversation) -> list[Any]:
        messages: list[Any] = [{"role": "system", "content": chat.system}] if chat.system else []
        for turn in chat.turns:
            images = [
                {"type": "image_url", "image_url": {"url": self._data_url(image)}}
                for image in turn.images
            ]
            content = [*images, {"type": "text", "text": turn.text}] if images else turn.text
            messages.append({"role": turn.role, "content": content})
        return messages


def _constraints(sampling: Sampling) -> dict[str, Any]:
    """Each is sent only if it is set, as many servers refuse some of them."""
    options: dict[str, Any] = {
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "extra_body": {"top_k": sampling.top_k} if sampling.top_k else {},
    }
    if sampling.repetition_penalty != 1:
        options["extra_body"]["repetition_penalty"] = sampling.repetition_penalty
    if sampling.json_schema:
        schema = {"name": "answer", "schema": json.loads(sampling.json_schema)}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {name: value for name, value in options.items() if value}


def _usage(reply: Any) -> tuple[int, int]:
    usage = reply.usage
    return (usage and usage.prompt_tokens) or 0, (usage and usage.completion_tokens) or 0


def _scores(steps: list[Any], continuations: tuple[str, ...]) -> tuple[float, ...]:
    chances, text, so_far = dict.fromkeys(continuations, 0.0), "", 0.0
    for step in steps:
        offered = {each.token: each.logprob for each in (*(step.top_logprobs or ()), step)}
        for token, logprob in offered.items():
            if token.strip() and (ended := (text + token).strip()) in chances:
                chances[ended] += math.exp(so_far + logprob)
        text, so_far = text + step.token, so_far + step.logprob
    return tuple(
        math.log(chance) if chance else -math.inf for chance in map(chances.get, continuations)
    )


def _without(headers: list[str], key: str) -> dict[str, Any]:
    """Drops these headers, and puts the request's own back where one of them had replaced it."""
    own = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    return {name: own.get(name.lower(), openai.Omit()) for name in headers}


def _data_url(image: Image) -> str:
    """Encodes an image for a request.

    Re-encoded, so that every server sees the upright RGB picture and none of its metadata.
    """
    picture, buffer = decode(image), io.BytesIO()
    picture.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    picture.info.clear()
    kind = "jpeg" if image.data.startswith(b"\xff\xd8") else "png"
    picture.save(buffer, kind, quality=95, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
