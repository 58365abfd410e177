"""Teaches SmolVLM-256M to correct its own descriptions, from a folder of photos.

python benchmarks/small_volcano.py PHOTOS runs/small-volcano

The model is OUT/model, and loop_scores.py tests it. The same command resumes.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import command_line

from volcano_ray.core.settings import CPU_MODEL

TOKENS = 128  # of a description
_RECIPE = "--lora", "--lora-rank", 32, "--learning-rate", 1.5e-3, "--batch-size", 12


def main(options: argparse.Namespace) -> dict[str, Any]:
    began, out = time.monotonic(), options.out.resolve()
    flags = ["--model", CPU_MODEL, "--images", options.photos.resolve(), "--limit", options.limit]
    flags += ["--data", options.annotations] if options.annotations else ["--teacher", "self"]
    flags += ["--synonyms", options.synonyms] if options.synonyms else []
    flags += ["--max-new-tokens", TOKENS, "--pairs", 1, "--quizzed", 30]
    built = command_line.summary("build", "feedback", *flags, "--out", out / "data")
    data = [out / "data"]
    if options.control:
        data = [out / "data" / name for name in ("corrected.json", "gold.json")]
    trained = command_line.summary(
        *("train", "--model", CPU_MODEL, "--images", options.photos.resolve()),
        *(part for each in data for part in ("--data", each)),
        *("--out", out / ("control" if options.control else "model")),
        *(*_RECIPE, "--no-gradient-checkpointing", "--pack-tokens", 2048),
    )
    figures = {key: trained[key] for key in ("samples", "steps", "metrics", "timings")}
    return {"built": built["built"], "trained": figures, "seconds": time.monotonic() - began}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--annotations", help="without them, the model teaches itself")
    parser.add_argument("--synonyms", help="CHAIR's file")
    parser.add_argument("--limit", type=int, default=214, help="the first N photos")
    parser.add_argument("--control", action="store_true", help="train on plain corrected answers")
    print(json.dumps(main(parser.parse_args()), indent=2))
