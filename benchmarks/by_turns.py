"""Times the engine, its other forms and vLLM by turns, so that a shared CPU's moods cancel out.

python benchmarks/by_turns.py POPE_FILES COCO --vllm-python VLLM_ENV/bin/python
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import measure
import questions
import torch
import vllm_peer
from throughput import PHOTOS
from workloads import Timing, Workload

from volcano_ray.core.settings import ModelSettings
from volcano_ray.engine import hardware
from volcano_ray.models.identity import pin
from volcano_ray.replica import load_long_lived

type Timer = Callable[[Workload], Timing]
_OURS = "volcano-ray"
_FORMS: dict[str, Any] = {"int8": {"quantize": "int8"}, "transformers": {"backend": "transformers"}}


@cache
def _engine(settings: ModelSettings) -> Any:
    return load_long_lived(settings).generator


def _time_engine(settings: ModelSettings, workload: Workload) -> Timing:
    return measure.time_engine(_engine(settings), workload)[1]


@contextmanager
def started(settings: ModelSettings, warm_up: Workload) -> Iterator[Timer]:
    """An engine in a process of its own: two teams of OpenMP threads would slow each other."""
    with get_context("spawn").Pool(1) as process:
        process.apply(_time_engine, (settings, warm_up))
        yield lambda workload: process.apply(_time_engine, (settings, workload))


def compare(workload: Workload, timers: dict[str, Timer], repeats: int) -> None:
    runs = {name: (timer, workload) for name, timer in timers.items()}
    if "vLLM" in timers and len(workload.distinct().questions) < len(workload.questions):
        runs["vLLM, distinct questions only"] = timers["vLLM"], workload.distinct()
    turns = [{name: timer(part) for name, (timer, part) in runs.items()} for _ in range(repeats)]
    for name in runs:
        seconds = ", ".join(f"{turn[name].seconds:.1f}" for turn in turns)
        ratio = median(turn[name].seconds / turn[_OURS].seconds for turn in turns)
        theirs, ours = turns[0][name].answers, turns[0][_OURS].answers
        same = sum(ours[asked] == text for asked, text in theirs.items()) / len(theirs)
        print(f"| {workload.name} | {name} | {seconds} | {ratio:.2f} | {same:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="POPE's files")
    add("images")
    add("--workloads", nargs="+", default=["pope-loop", "open-loop", "check", "single"])
    add("--photos", type=int, help="the most for any workload")
    add("--questions", type=int, help="the most for any workload")
    add("--model")
    add("--beside", nargs="*", choices=_FORMS, default=["int8"], help="our own other forms")
    add("--repeats", type=int, default=3)
    add("--vllm-python", help="the python of an environment that has vLLM")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        unseen = questions.for_photos("pope-loop", questions.generate_photos(scratch, 1))
        warm_up, timers = Workload("pope-loop", unseen[:1]), {}
        dtype = hardware.choose_dtype("auto", torch.device("cpu"))
        settings = pin(ModelSettings(model=options.model, device="cpu", dtype=dtype), has_gpu=False)
        timers[_OURS] = stack.enter_context(started(settings, warm_up))
        for name in options.beside:
            timers[name] = stack.enter_context(started(replace(settings, **_FORMS[name]), warm_up))
        if options.vllm_python:
            timers["vLLM"] = stack.enter_context(
                vllm_peer.started(options.vllm_python, settings, {}, warm_up)
            )
        print(f"{settings.model} in {settings.dtype} on {measure.hardware(torch.device('cpu'))}")
        print("| workload | system | seconds | time, over ours | same answers |")
        for name in options.workloads:
            count = min(filter(None, (PHOTOS["cpu"][name], options.photos)))
            data = options.data if name == "pope-loop" else None
            asked = questions.from_files(name, data, options.images, count)
            compare(Workload(name, asked[: options.questions]), timers, options.repeats)


if __name__ == "__main__":
    main()
