"""Builds data from COCO photos, trains SmolVLM-256M for the loop, and tests it on other photos.

python benchmarks/small_volcano.py DATA runs/small-volcano

docs/results.md says which public files DATA holds. The same command resumes. The model is
OUT/RECIPE. Of several --recipes, the best on the validation photos is tested.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import command_line
import loop_scores

from volcano_ray.core.settings import CPU_MODEL
from volcano_ray.eval.tasks.pope.question_files import read_questions

# Each one's data, under the built folder, and its flags.
RECIPES = {
    "lora": ("", ("--lora", "--lora-rank", 32, "--learning-rate", 5e-4, "--batch-size", 16)),
    "full": ("feedback.json", ("--learning-rate", 1e-4, "--batch-size", 16, "--limit", 640)),
}


def write_splits(data: Path, out: Path) -> None:
    """To test: POPE's photos and a fifth of the rest. To validate: a seventh of what is left."""
    official = read_questions(str(data / "pope/with_images"), with_images=False).samples
    held_out = {sample.columns["image"] for sample in official}
    for kind in ("instances", "captions"):
        coco = json.loads((data / f"coco/{kind}_subset.json").read_bytes())
        if kind == "instances":
            rest = sorted(i["id"] for i in coco["images"] if i["file_name"] not in held_out)
            seen = [id for id in rest if id not in rest[::5]]
            splits = {"test": rest[::5], "validation": seen[::7]}
            splits["train"] = [id for id in seen if id not in seen[::7]]
        for split, ids in splits.items():
            part = coco | {
                "images": [each for each in coco["images"] if each["id"] in ids],
                "annotations": [each for each in coco["annotations"] if each["image_id"] in ids],
            }
            (out / f"{kind}_{split}.json").write_text(json.dumps(part))


def main(data: Path, out: Path, recipes: list[str]) -> dict[str, Any]:
    began, photos = time.monotonic(), data / "coco/val2014"
    out.mkdir(parents=True, exist_ok=True)
    write_splits(data, out)

    def build(kind: str, split: str, *flags: object) -> dict[str, Any]:
        sources = "--data", out / f"instances_{split}.json", "--images", photos
        return command_line.summary("build", kind, *sources, "--out", out / split, *flags)["built"]

    def train(name: str, records: Path, recipe: str) -> dict[str, Any]:
        flags = "--model", CPU_MODEL, "--images", photos, "--no-gradient-checkpointing"
        summary = command_line.summary(
            "train", "--data", records, "--out", out / name, *flags, *RECIPES[recipe][1]
        )
        return {key: summary[key] for key in ("samples", "steps", "metrics", "timings")}

    def ask(model: object, name: str, *folders: Path, loop: bool = True) -> loop_scores.Answers:
        return loop_scores.answers(str(model), folders, photos, out / f"{name}.json", loop=loop)

    results: dict[str, Any] = {
        "built": {
            "train": build("feedback", "train", "--model", CPU_MODEL, "--pairs", 2),
            "validation": build("pope", "validation"),
            "test": build("pope", "test"),
        },
        "training": {
            recipe: train(recipe, out / "train" / RECIPES[recipe][0], recipe) for recipe in recipes
        },
    }
    scorer = loop_scores.Scorer(data)
    results["validation"] = tried = {
        recipe: scorer.scores(ask(out / recipe, f"validation-{recipe}", out / "validation"))
        for recipe in recipes
    }
    results["chosen"] = best = max(recipes, key=lambda recipe: loop_scores.merit(tried[recipe]))
    results["training"]["control"] = train("control", out / "train/gold.json", best)
    tests = data / "pope/with_images", out / "test"
    answers = {
        "untuned": ask(CPU_MODEL, "test-untuned", *tests, loop=False),
        "control": ask(out / "control", "test-control", *tests, loop=False),
        "volcano": ask(out / best, f"test-{best}", *tests),
    }
    results["test"] = {name: scorer.scores(each) for name, each in answers.items()}
    results["final_against"] = {
        name: loop_scores.gain(each, answers["volcano"]) for name, each in answers.items()
    }
    return results | {"seconds": time.monotonic() - began}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["lora"])
    arguments = parser.parse_args()
    print(
        json.dumps(
            main(arguments.data.resolve(), arguments.out.resolve(), arguments.recipes), indent=2
        )
    )
