import asyncio
import threading

import pytest
import torch

from volcano_ray import ModelSettings
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.engine.loading import build_engine
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint

TOLERANCE = 1e-3  # on a logit, in float32


def small_engine(model, slots, step_tokens=1024, contexts=64, dtype="float32", plans_ahead=False):
    settings = ModelSettings(model=str(model), dtype=dtype, device="cpu")
    checkpoint = open_checkpoint(settings)
    family = family_of(checkpoint, settings)
    size = slots * family.shape.kv_values_per_token * getattr(torch, dtype).itemsize
    settings = ModelSettings(model=str(model), dtype=dtype, device="cpu", kv_memory=size)
    limits = Limits(
        step_tokens=step_tokens,
        step_tiles=2,
        contexts=contexts,
        draft_rows=4 if plans_ahead else 64,
        plans_ahead=plans_ahead,
    )
    return build_engine(family, checkpoint.read_weights, settings, limits)


def fixed(count, *contexts, blend=None, **sampling):
    return Request(contexts, Sampling(max_new_tokens=count, ignore_eos=True, **sampling), blend)


def complete(engine, *requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def complete_in_order(engine, *requests):
    """All arrive before the first step, so that the schedule does not depend on the machine."""

    async def together():
        for context in (context for request in requests for context in request.contexts):
            await engine.prompt(context)
        gate = threading.Event()
        holding = asyncio.create_task(engine.when_idle(lambda _: gate.wait()))
        tasks = [asyncio.create_task(engine.generate(request)) for request in requests]
        await asyncio.sleep(0)
        gate.set()
        await holding
        return await asyncio.gather(*tasks)

    return asyncio.run(together())


def to_rounding(trace):
    """Equals any trace whose numbers are the same but for what the batch can change."""
    match trace:
        case dict():
            return {key: to_rounding(value) for key, value in trace.items()}
        case list():
            return list(map(to_rounding, trace))
    return pytest.approx(trace, abs=1e-3) if isinstance(trace, float) else trace


def ids_of(completion):
    return [token.id for token in completion.tokens]


class Recorder:
    """A blend that keeps the logits of each step."""

    def __init__(self, blend=None):
        self.blend, self.steps = blend, []

    def __call__(self, logits, steps):
        assert steps.tolist() == [len(self.steps)]
        blended, notes = self.blend(logits, steps) if self.blend else (logits[0], None)
        self.steps.append(blended[0].clone())
        return blended, notes


def assert_matches(recorder, completion, expected):
    """The same logits to rounding, and so the same greedy tokens except at a near-tie."""
    torch.testing.assert_close(torch.stack(recorder.steps), expected, atol=TOLERANCE, rtol=0)
    chosen = expected.gather(1, torch.tensor(ids_of(completion))[:, None])[:, 0]
    assert (expected.amax(1) - chosen).max() <= 2 * TOLERANCE
