"""The replicas of a running `serve`, as a batch job uses them."""

import asyncio
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from volcano_ray.core.errors import InputError, VolcanoError
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.runtime.crashes import ReplicaDied
from volcano_ray.runtime.grouping import image_key
from volcano_ray.runtime.nodes import SharedPaths

MODEL_DEPLOYMENT = "model"
_SECONDS_BETWEEN_CHECKS = 30
_LONGEST_WAIT = 8.0


class Served(NamedTuple):
    model: ModelSettings
    most_replicas: int


def find_served(name: str) -> Served:
    from ray import serve

    running = list(serve.status().applications)
    if name not in running:
        others = f"only {', '.join(running)}" if running else "start one with `volcano-ray serve`"
        raise InputError(f"there is no pool named {name!r}: {others}")
    return serve.get_app_handle(name).describe.remote().result()


class ServedReplica:
    """Takes the place of a Replica, and forwards its rows to those of a `serve`."""

    def __init__(self, name: str, settings: ModelSettings, paths: SharedPaths) -> None:
        from ray import serve

        self._model: Any = serve.get_deployment_handle(MODEL_DEPLOYMENT, name)
        self._pool, self._paths = name, paths
        self.settings, self.name = settings, ""  # of the replica that gave the last answers

    def counters(self) -> dict[str, int]:
        return {}  # the service's own would hold its other callers' work

    async def answer_samples(
        self, samples: Sequence[Sample], settings: MethodSettings
    ) -> list[Outcome]:
        from ray.exceptions import RayActorError
        from ray.serve.exceptions import BackPressureError, RayServeException

        model, wait = self._model.options(session_id=image_key(samples[0])), 0.5
        while True:
            try:
                outcomes = await self._while_served(
                    model.answer_samples.remote(samples, settings, self._paths)
                )
            except BackPressureError:
                outcomes = None
            except RayServeException as error:
                raise VolcanoError(f"the pool {self._pool!r} has stopped: {error}") from error
            except RayActorError as error:
                raise ReplicaDied from error
            if isinstance(outcomes, VolcanoError):
                raise outcomes
            if outcomes is not None:
                # A replica knows which dtype it chose.
                self.name, self.settings, answered = outcomes
                return answered
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, _LONGEST_WAIT)

    async def _while_served(self, response: Any) -> Any:
        """Awaits a response, and raises if the service goes away.

        Serve would wait for ever for a replica of a service that has been deleted.
        """
        from ray import serve

        pending = asyncio.ensure_future(response)
        while not (await asyncio.wait([pending], timeout=_SECONDS_BETWEEN_CHECKS))[0]:
            if self._pool not in (await asyncio.to_thread(serve.status)).applications:
                raise VolcanoError(f"the pool {self._pool!r} has stopped")
        return pending.result()
