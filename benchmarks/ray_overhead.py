"""`eval pope` through Ray Data, once running, as a share of the bare engine's speed.

python benchmarks/ray_overhead.py --data POPE_FILES --images PHOTOS
"""

import argparse
import asyncio
import json
import tempfile
import time
from multiprocessing import get_context
from statistics import median

import command_line

from volcano_ray import MethodSettings, Replica
from volcano_ray.eval.tasks.pope import Pope
from volcano_ray.eval.tasks.pope.question_files import read_questions


def bare_seconds(data: str, images: str, model: str | None) -> float:
    questions, replica = read_questions(data, images=images), Replica(model)
    samples = [sample.with_images(questions.locate) for sample in questions.samples]
    samples.sort(key=lambda sample: sample.columns["image"])
    settings = MethodSettings(mode="volcano", max_new_tokens=Pope.max_new_tokens)
    started = time.perf_counter()
    asyncio.run(replica.answer_samples(samples, settings))
    return time.perf_counter() - started


def ray_timings(data: str, images: str, model: str | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--data", data, "--images", images, "--out", out, "--replicas", 1]
        flags += ["--model", model] if model else []
        return command_line.summary("eval", "pope", *flags)["timings"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", required=True)
    parser.add_argument("--model")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    inputs, runs = (arguments.data, arguments.images, arguments.model), []
    for _ in range(arguments.repeats):  # by turns, so that a drifting machine favours neither
        with get_context("spawn").Pool(1) as process:
            bare = process.apply(bare_seconds, inputs)
        runs.append({"bare_seconds": bare, **ray_timings(*inputs)})
    share = median(run["bare_seconds"] / run["answering_seconds"] for run in runs)
    print(json.dumps({"share_of_bare": share, "runs": runs}, indent=2))
