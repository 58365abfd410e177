"""The replicas of a running `serve`, as a batch job uses them."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from volcano_ray.batch.grouping import image_key
from volcano_ray.batch.nodes import SharedPaths
from volcano_ray.errors import InputError, VolcanoError
from volcano_ray.sample import Outcome, Sample
from volcano_ray.settings import MethodSettings, ModelSettings

MODEL_DEPLOYMENT = "model"
_MOST_DEATHS = 3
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
    """Stands where a Replica would. It loads no model."""

    def __init__(self, name: str, paths: SharedPaths) -> None:
        from ray import serve

        self._model: Any = serve.get_deployment_handle(MODEL_DEPLOYMENT, name)
        self._name, self._paths = name, paths
        self.settings: ModelSettings = self._model.settings.remote().result()

    def counters(self) -> dict[str, int]:
        return {}  # the service's own would hold its other callers' work

    async def answer_samples(
        self, samples: Sequence[Sample], settings: MethodSettings
    ) -> list[Outcome]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import BackPressureError, RayServeException

        model = self._model.options(session_id=image_key(samples[0]))
        wait, deaths = 0.5, 0
        while deaths < _MOST_DEATHS:
            try:
                outcomes = await model.answer_samples.remote(samples, settings, self._paths)
            except BackPressureError:
                outcomes = None
            except RayServeException as error:
                raise VolcanoError(f"the pool {self._name!r} has stopped: {error}") from error
            except RayError:
                outcomes, deaths = None, deaths + 1
            if isinstance(outcomes, VolcanoError):
                raise outcomes
            if outcomes is not None:
                return outcomes
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, _LONGEST_WAIT)
        failure = f"the pool's replica died {_MOST_DEATHS} times while it had this row"
        return [Outcome(error=failure)] * len(samples)
