"""Times one workload on the engine and, in the same run, on its peers.

python benchmarks/throughput.py pope-loop --data POPE_FILES --images PHOTOS --json
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

from typing import cast

import measure
import questions
import torch
import vllm_peer
import workloads
from measure import Figures
from workloads import Timing, Workload

from volcano_ray import Replica
from volcano_ray.engine.engine import Engine
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint

PHOTOS = {
    "cpu": {"pope-loop": 6, "open-loop": 20, "snowball": 20, "single": 1, "check": 20},
    "cuda": {"pope-loop": 500, "open-loop": 500, "snowball": 5000, "single": 1, "check": 2000},
}
PEERS = ("one-at-a-time", "batched", "vllm")
BATCH_SIZE = 54


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", choices=workloads.LENGTHS)
    add("--data", help="POPE's files, or MMHal-Bench's template; default: generated questions")
    add("--images", help="folder of photos; default: generated photos")
    add("--photos", type=int, help="how many photos to use")
    add("--model")
    add("--backend", choices=("engine", "transformers"))
    add("--mode", choices=("rvd", "anchor"), help="for `snowball`; default: rvd")
    add("--dtype", default="auto")
    add("--quantize", choices=["int8"], help="for the engine alone")
    add("--device", default="auto")
    add("--tiles", action="store_true")
    add("--natural", action="store_true", help="the real methods and real stops, not fixed lengths")
    add(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="give none to time the engine alone",
    )
    add("--repeats", type=int, default=1, help="the engine and vLLM each give their median run")
    add("--baseline-questions", type=int, default=4, help="subsample for one-at-a-time")
    add("--vllm-python", help="the python of an environment that has vLLM")
    add("--vllm-options", type=json.loads, default={}, help="JSON keywords for vllm.LLM")
    add("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.data and not arguments.images:
        parser.error("--data needs --images")
    return arguments


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Figures:
    name = arguments.workload
    keys = "model", "backend", "dtype", "quantize", "device", "tiles"
    replica = Replica(**{key: getattr(arguments, key) for key in keys})
    engine, settings = cast("Engine", replica.generator), replica.settings
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    count = arguments.photos or PHOTOS[device.type][name]
    if arguments.images:
        asked = questions.from_files(name, arguments.data, arguments.images, count)
    else:
        asked = questions.for_photos(name, questions.generate_photos(scratch, count))
    if not asked:
        sys.exit(f"{arguments.images} holds none of the photos")
    workload = Workload(name, asked, arguments.natural, arguments.mode)
    unseen = questions.for_photos(name, questions.generate_photos(scratch, 1, seed=1))
    warm_up = replace(workload, questions=unseen[:2])

    workloads.run(warm_up, engine)
    runs = [measure.time_engine(engine, workload) for _ in range(arguments.repeats)]
    ours, our_timing = measure.median_run(runs)
    if name == "snowball":
        ours |= measure.time_snowball_direct(engine, workload, ours)
    family = family_of(open_checkpoint(settings), settings)
    del engine, replica  # the peers get its memory, and its threads stop
    torch.cuda.empty_cache()
    ours |= measure.arithmetic_limit(family, ours["counters"], device, dtype)

    timed: dict[str, tuple[Figures, Timing]] = {}
    if {"one-at-a-time", "batched"} & set(arguments.peers) and name != "check":
        from transformers import AutoModelForImageTextToText

        model = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=dtype).to(device)
        few = workload.distinct().first(arguments.baseline_questions)
        for peer, part, size in (
            ("one-at-a-time", few, 1),
            ("batched", workload.first(BATCH_SIZE), BATCH_SIZE),
        ):
            if peer in arguments.peers and (size == 1 or name != "single"):
                timed[peer] = measure.time_transformers(model, family, part, warm_up.first(1), size)
        del model
        torch.cuda.empty_cache()
    if "vllm" in arguments.peers and arguments.vllm_python and name != "snowball":  # it has no RVD
        parts = {"vllm": workload}
        if ours["distinct"] < ours["questions"]:
            parts["vllm, distinct questions only"] = workload.distinct()
        repeated = [*parts.values()] * arguments.repeats
        options = arguments.vllm_options
        with vllm_peer.started(arguments.vllm_python, settings, options, warm_up) as time_vllm:
            timings = list(map(time_vllm, repeated))
        for index, peer in enumerate(parts):
            runs = [
                (measure.figures(workload, each), each) for each in timings[index :: len(parts)]
            ]
            timed[peer] = measure.median_run(runs)
    return {
        "workload": name,
        "lengths": "natural" if workload.natural else "fixed",
        "model": settings.model,
        "dtype": settings.dtype,
        "hardware": measure.hardware(device),
        **ours,
        "share_of_limit": ours["limit_seconds"] / ours["seconds"],
        "peers": {peer: measure.compare(ours, our_timing, *each) for peer, each in timed.items()},
    }


def show(result: Figures) -> None:
    print("{workload}, {lengths} lengths: {model} in {dtype} on {hardware}".format(**result))
    line = "{name:32}{questions:7} questions{seconds:9.2f} s{questions_per_second:9.2f} a second"
    print(
        line.format(name="volcano-ray", **result), f" {result['share_of_limit']:.0%} of the limit"
    )
    for name, peer in result["peers"].items():
        print(line.format(name=name, **peer), f" we are {peer['speedup']:.2f}x")
    if "times_direct" in result:
        print(f"The blend takes {result['times_direct']:.2f}x the time of our own direct")


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory() as scratch:
        result = benchmark(arguments, Path(scratch))
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)
