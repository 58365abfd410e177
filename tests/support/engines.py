import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from volcano_ray import ModelSettings
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.engine.loading import build_engine
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint

TOLERANCE = 1e-3  # on a logit, in float32


def small_engine(
    model, slots, step_tokens=1024, contexts=64, dtype="float32", plans_ahead=False, quantize=None
):
    settings = ModelSettings(model=str(model), dtype=dtype, device="cpu", quantize=quantize)
    checkpoint = open_checkpoint(settings)
    family = family_of(checkpoint, settings)
    size = slots * family.shape.kv_values_per_token * getattr(torch, dtype).itemsize
    settings = replace(settings, kv_memory=size)
    limits = Limits(
        step_tokens=step_tokens,
        step_tiles=2,
        sequences=contexts,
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
        holding = asyncio.create_task(engine.core.when_idle(lambda _: gate.wait()))
        tasks = [asyncio.create_task(engine.generate(request)) for request in requests]
        await asyncio.sleep(0)
        gate.set()
        await holding
        return await asyncio.gather(*tasks)

    return asyncio.run(together())


def check_tree(tree, private_slots):
    """Every slot is exactly one of: free, in the tree, or privately owned."""
    nodes = list(tree.root.children.values())
    for node in nodes:
        nodes.extend(node.children.values())
    owned = [tree._free[: tree._free_count], *private_slots, *(node.slots for node in nodes)]
    assert np.array_equal(np.sort(np.concatenate(owned)), np.arange(tree.capacity))
    idle = {node for node in nodes if node.holders == 0}
    assert idle == set(tree._idle)
    assert tree._idle_tokens == sum(len(node.keys) for node in idle)


def check_scheduler(scheduler):
    running = (sequence for group in scheduler.running for sequence in group.sequences)
    check_tree(scheduler.tree, [each.slots[each.node.end : each.computed] for each in running])


def slots_in_use(engine):
    """Waits until the engine is idle, checks the pool's integrity, and counts held slots."""
    asyncio.run(engine.core.when_idle(lambda _: check_scheduler(engine.core.scheduler)))
    return engine.core.load()["kv_tokens_in_use"]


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
        result = self.blend(logits, steps) if self.blend else logits[0]
        blended, notes = result if isinstance(result, tuple) else (result, None)
        self.steps.append(blended[0].clone())
        return blended, notes


def assert_matches(recorder, completion, expected):
    """The same logits to rounding, and so the same greedy tokens except at a near-tie."""
    torch.testing.assert_close(torch.stack(recorder.steps), expected, atol=TOLERANCE, rtol=0)
    chosen = expected.gather(1, torch.tensor(ids_of(completion))[:, None])[:, 0]
    assert (expected.amax(1) - chosen).max() <= 2 * TOLERANCE
