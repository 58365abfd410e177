"""Times a workload on the engine and on transformers, and turns timings into figures."""

from __future__ import annotations

import platform
import re
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import workloads
from transformers_peer import TransformersPeer
from workloads import Timing, Workload

from volcano_ray.engine.engine import Engine
from volcano_ray.models.families.base import Family

Figures = dict[str, Any]


def figures(workload: Workload, timing: Timing) -> Figures:
    return {
        "questions": len(workload.questions),
        "seconds": timing.seconds,
        "questions_per_second": len(workload.questions) / timing.seconds,
        "new_tokens": timing.new_tokens,
    }


def time_engine(engine: Engine, workload: Workload) -> tuple[Figures, Timing]:
    """From empty caches. Raises if the engine did less than the workload asks."""
    engine.clear_caches()
    before = asdict(engine.counters)
    timing = workloads.run(workload, engine)
    counted = {name: value - before[name] for name, value in asdict(engine.counters).items()}
    photos = len({question.image for question in workload.questions})
    if counted["vision_passes"] < photos:  # a photo that came twice would fake the result
        raise AssertionError(f"{counted['vision_passes']} vision passes for {photos} photos")
    if not sum(timing.distinct_tokens.values()) <= counted["generated_tokens"] <= timing.new_tokens:
        raise AssertionError(f"{counted['generated_tokens']} tokens were generated")
    distinct = len(workload.distinct().questions)
    return figures(workload, timing) | {
        "photos": photos,
        "distinct": distinct,
        "counters": counted,
    }, timing


def median_run(runs: list[tuple[Figures, Timing]]) -> tuple[Figures, Timing]:
    middle, timing = sorted(runs, key=lambda run: run[1].seconds)[len(runs) // 2]
    return middle | {"seconds_of_each_run": [each.seconds for _, each in runs]}, timing


def time_snowball_direct(engine: Engine, workload: Workload, with_rvd: Figures) -> Figures:
    direct, _ = time_engine(engine, replace(workload, mode="direct"))
    return {
        "direct_seconds": direct["seconds"],
        "times_direct": with_rvd["seconds"] / direct["seconds"],
    }


def time_transformers(
    model: Any, family: Family, workload: Workload, warm_up: Workload, batch_size: int
) -> tuple[Figures, Timing]:
    peer = TransformersPeer(model, family, batch_size)
    workloads.run(warm_up, peer)
    peer.forget_images()
    timing = workloads.run(workload, peer, one_at_a_time=batch_size == 1)
    return figures(workload, timing), timing


def compare(ours: Figures, our_timing: Timing, theirs: Figures, their_timing: Timing) -> Figures:
    same = [our_timing.answers[asked] == text for asked, text in their_timing.answers.items()]
    speedup = ours["questions_per_second"] / theirs["questions_per_second"]
    return theirs | {"speedup": speedup, "same_answers": sum(same) / len(same)}


def arithmetic_limit(
    family: Family, counted: dict[str, int], device: torch.device, dtype: torch.dtype
) -> Figures:
    """The time that the work done would take at this machine's own rate of matrix products.

    It counts the linear layers and the vision tower. Decoder attention and memory are left out.
    """
    shape, vision = family.shape, family.config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    layer = 8 * vision.hidden_size**2 + 4 * vision.hidden_size * (
        vision.intermediate_size + patches
    )
    per_token = 2 * (shape.parameter_count - 2 * shape.width * shape.stored_vocabulary)
    wrong_guesses = counted["drafted_tokens"] - counted["accepted_drafts"]
    operations = (
        counted["vision_passes"] * vision.num_hidden_layers * patches * layer
        + (counted["computed_tokens"] - wrong_guesses) * per_token
        + counted["generated_tokens"] * 2 * shape.width * shape.vocabulary
    )
    side = 8192 if device.type == "cuda" else 1536
    matrix, fastest = torch.randn(side, side, device=device, dtype=dtype), float("inf")
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - started)
    rate = 2 * side**3 / fastest
    return {"gflop_per_second": rate / 1e9, "limit_seconds": operations / rate}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    kind = torch.backends.cpu.get_cpu_capability()
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads, {kind}"
