"""A paid text model whose replies are saved, so that none is paid for twice."""

import asyncio
import hashlib
import json
import re
import sys
from functools import cached_property

from volcano_ray.backends.credentials import Role
from volcano_ray.core import storage
from volcano_ray.core.chat import Conversation, Generator, Request, Sampling, Turn
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.settings import ModelSettings

TEMPERATURES = (0.0, 0.5, 1.0)  # a reply that cannot be used is asked for again, a little warmer
_PATIENCE_SECONDS = 600  # for a model that reasons first


class ReplyCache:
    """Asks a text model, and saves each reply so that it is not paid for again.

    `role` names the folder of replies, and the key's variable: JUDGE_API_KEY for "judge".
    """

    def __init__(self, role: Role, remote: ModelSettings) -> None:
        self._role, self._remote = role, remote
        self._in_flight: dict[str, asyncio.Task[str]] = {}

    def check_endpoint(self) -> None:
        """One small call, so that a wrong key or name shows before any long work."""
        try:
            asyncio.run(self._call("Reply with the word OK.", 0.0))
        except SampleError as error:
            raise InputError(f"the {self._role} does not work: {error}") from error
        finally:
            vars(self).pop("_model", None)  # a client cannot be sent to a worker

    async def reply(self, prompt: str, temperature: float, folder: str) -> str:
        asked = json.dumps([self._remote.model, self._remote.endpoint, temperature, prompt])
        name = f"{folder}/{self._role}/{hashlib.sha256(asked.encode()).hexdigest()[:32]}.json"
        if name not in self._in_flight:
            task = asyncio.create_task(self._saved_or_new(name, prompt, temperature))
            task.add_done_callback(lambda _: self._in_flight.pop(name))
            self._in_flight[name] = task
        return await self._in_flight[name]

    async def _saved_or_new(self, name: str, prompt: str, temperature: float) -> str:
        if saved := storage.read_file(name):
            return json.loads(saved)["reply"]
        reply = await self._call(prompt, temperature)
        record = {"model": self._remote.model, "prompt": prompt, "reply": reply}
        storage.write_file(name, [json.dumps(record, indent=2).encode()])
        return reply

    async def _call(self, prompt: str, temperature: float) -> str:
        sampling = Sampling(max_new_tokens=sys.maxsize, temperature=temperature)
        request = Request((Conversation((Turn("user", prompt),)),), sampling)
        if (reply := await self._model.generate(request)).finish == "length":
            raise SampleError(f"the {self._role}'s reply was cut off by its server's own limit")
        return reply.text

    @cached_property
    def _model(self) -> Generator:
        from volcano_ray.backends.endpoint import Endpoint

        return Endpoint(self._remote, role=self._role, timeout=_PATIENCE_SECONDS)


def quoted(value: object) -> str:
    """Quotes a value as JSON on one line, so that it cannot leave its place in a prompt."""
    escaped = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda c: f"\\u{ord(c[0]):04x}", escaped)
