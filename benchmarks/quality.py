"""Makes the tables of docs/results.md from real runs. Each run resumes if it is interrupted.

python benchmarks/quality.py ../shared/data runs/quality [pope snowball wpi chair]
"""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

import command_line

from volcano_ray.inputs.built_in import false_history
from volcano_ray.methods import METHODS
from volcano_ray.tasks.pope.question_files import read_questions

WPI_SAMPLES, WPI_PHOTOS, CHAIR_PHOTOS = 48, 12, 30


def evaluate(task: str, out: Path, *flags: object) -> dict[str, Any]:
    return command_line.summary("eval", task, "--out", out, *flags)


def cells(values: Mapping[str, float], intervals: Mapping[str, Any], *names: str) -> str:
    def cell(name: str) -> str:
        if name not in values:
            return ""
        shown = (values[name], *(intervals[name] or ()))
        return ("{:.1f} ({:.1f} to {:.1f})" if intervals[name] else "{:.1f}").format(
            *(v * (1 if name == "length" else 100) for v in shown)
        )

    return " | ".join(map(cell, names))


def row(label: str, scores: Mapping[str, Any], *names: str) -> str:
    return f"{label} | {cells(scores['metrics'], scores['intervals'], *names)}"


def pope(data: Path, out: Path) -> Iterator[str]:
    flags = "--data", data / "pope/with_images", "--images", data / "coco/val2014"
    for mode in METHODS:
        ablations = ["--ablations"] if mode == "volcano" else []
        run = evaluate("pope", out / f"pope-{mode}", *flags, "--mode", mode, *ablations)
        for name, each in {f"`{mode}`": run, **run.get("variants", {})}.items():
            yield row(name, each, "accuracy", "f1", "yes_ratio")


def snowball(data: Path, out: Path) -> Iterator[str]:
    """POPE's distinct questions, after one true or false sentence about the object."""
    records = {}
    for sample in read_questions(str(data / "pope/with_images"), with_images=False).samples:
        image, question, label = (sample.columns[key] for key in ("image", "question", "label"))
        thing, is_there = re.sub("^Is there an? | in the image.$", "", question), label == "yes"
        records[image, question] = {
            "sample_id": sample.id,
            "imageId": Path(image).stem,
            "question": question,
            "answer": label,
            "modified_answer": "no" if is_there else "yes",
            "hallucination_type": "existence" if is_there else "imagination",
            "image_description": false_history(thing, not is_there)[1]["content"],
            "modified_description": false_history(thing, is_there)[1]["content"],
        }
    file = out / "mmhalsnowball_test.json"
    file.write_text(json.dumps(list(records.values())))
    flags = "--data", file, "--images", data / "coco/val2014", "--question-prompts", "formatting"
    run = evaluate("snowball", out / "snowball", *flags, "--beta", "0,2,8", "--max-new-tokens", 3)
    for group in (name for name in run["groups"] if name.count(",") == 1):
        for beta, each in run["variants"].items():
            shown = cells(
                each["groups"][group],
                each["group_intervals"][group],
                "accuracy",
                "flip_rate",
                "weak_flip_rate",
            )
            yield f"{group.partition(',')[0]} | {beta.removeprefix('beta=')} | {shown}"


def wpi(data: Path, out: Path) -> Iterator[str]:
    """The answer is in the history, so a few photos stand in for those that are not at hand."""
    name = "utterance_wpi_factconv_choice.json"
    chosen = dict(list(json.loads((data / "snowball" / name).read_text()).items())[:WPI_SAMPLES])
    photos = sorted((data / "gqa_vg/images").iterdir())[:WPI_PHOTOS]
    for utterance, photo in zip(chosen.values(), cycle(photos)):
        utterance["context_list"][0]["content"] = photo.stem
    (out / name).write_text(json.dumps(chosen))
    flags = (
        "--data",
        out / name,
        "--images",
        photos[0].parent,
        "--model",
        "HuggingFaceTB/SmolVLM-500M-Instruct",
    )
    run = evaluate("wpi", out / "wpi", *flags, "--beta", "0,2,8", "--max-new-tokens", 8)
    for beta, each in run["variants"].items():
        yield row(beta, each, "accuracy") + f" | {each['unreadable']}"


def chair(data: Path, out: Path) -> Iterator[str]:
    flags = "--data", data / "chair/gt_objects.json", "--synonyms", data / "chair/synonyms.txt"
    more = "--images", data / "coco/val2014", "--limit", CHAIR_PHOTOS, "--max-new-tokens", 96
    run = evaluate("chair", out / "chair", *flags, *more, "--max-rounds", 1)
    for name, each in (("initial answers", run["initial"]), ("after one round", run)):
        yield row(name, each, "chair_s", "chair_i", "recall", "length")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (pope, snowball, wpi, chair)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("tables", nargs="*", default=list(tables))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for table in arguments.tables:
        print(f"\n{table}")
        for line in tables[table](arguments.data, arguments.out):
            print(f"| {line} |", flush=True)
