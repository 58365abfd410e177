"""Times every command, the Python API and the HTTP API, start-up included.

    python benchmarks/interfaces.py

Small inputs go to the default model. Large ones go to a tiny random model, so that our own work
shows. Photos and annotations are generated.
"""

import argparse
import base64
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import PIL.Image
import questions
import synthetic
from command_line import command

_PHOTOS, _BOXES = 5000, 7  # as COCO's validation set has
_ASKED = "Is there a dog? Answer yes or no."
_SHORT = "--max-new-tokens 8"
_TOY = "--model toy --max-new-tokens 2"
_COCO = "--data instances.json --images photos"
_POPE = "--data built-pope --images photos --limit 9000"
_COMMANDS = {
    "--help": "--help",
    "demo": "demo --out demo",
    "ask": f"ask small.jpg Why? {_SHORT}",
    "ask, 24 megapixels": f"ask large.jpg Why? {_SHORT}",
    "explain": f"explain small.jpg Why? {_SHORT} --max-rounds 1 --out map.html",
    "run, 1 row": f"run rows.jsonl --limit 1 {_SHORT} --out one",
    "run, 10,000 rows": f"run rows.jsonl {_TOY} --out many",
    "run, 10,000 rows already done": f"run rows.jsonl {_TOY} --out many",
    "build pope, 10 photos": f"build pope {_COCO} --limit 10 --out few",
    "build pope, 5,000 photos": f"build pope {_COCO} --out built-pope",
    "build snowball, 5,000 photos": f"build snowball {_COCO} --out snowball",
    "build feedback, 500 photos": f"build feedback {_COCO} --limit 500 {_TOY} --out feedback"
    " --no-descriptions",
    "train, 2,000 records": "train --data feedback --limit 2000 --model toy --out trained",
    "eval pope, sample": f"eval pope --data sample {_SHORT} --mode direct --out sample",
    "eval pope, 9,000, direct": f"eval pope {_POPE} {_TOY} --mode direct --out direct",
    "eval pope, 9,000, volcano": f"eval pope {_POPE} {_TOY} --max-rounds 1 --out volcano",
    "score, sample": "score pope --data sample --answers sample",
    "score, 9,000": f"score pope {_POPE} --answers direct",
    "compare, 9,000": "compare direct volcano",
    "report, sample": "report sample",
    "report, 9,000": "report direct volcano",
    "own data: eval qa, 1 row": f"eval qa --data rows.jsonl --limit 1 {_SHORT} --out qa-one",
    "own data: eval qa, 10,000 rows in 3 modes": f"eval qa --data rows.jsonl {_TOY} "
    "--mode direct,m3id,icd --out qa",
    "own data: score qa, 30,000 answers": "score qa --data rows.jsonl --answers qa",
    "own data: export, 1 row": "export qa-one one.xlsx",
    **{
        f"own data: export, a million rows as {kind}": f"export checked all.{kind}"
        for kind in ("csv", "xlsx", "jsonl", "parquet")
    },
    "own data: report, a million rows": "report checked",
}
_SCRIPTS = {
    "Replica and ask": "import volcano_ray; volcano_ray.Replica().ask('small.jpg', 'Why?', "
    "max_new_tokens=8)",
    "batch.answer, 10,000 rows": "import ray; from volcano_ray import batch; batch.connect(); "
    "batch.answer(ray.data.read_json('rows.jsonl'), 'toy', max_new_tokens=2).materialize()",
}


def write_inputs() -> None:
    draw, (photo,) = random.Random(0), questions.generate_photos(Path(), 1)
    PIL.Image.open(photo).resize((6000, 4000)).save("large.jpg")
    os.rename(photo, "small.jpg")
    synthetic.save_toy(Path("toy"))
    os.mkdir("photos")
    for id in range(_PHOTOS):
        PIL.Image.new("RGB", (64, 48), id).save(f"photos/{id}.png")
    annotations = {
        "images": [
            {"id": id, "file_name": f"{id}.png", "width": 64, "height": 48} for id in range(_PHOTOS)
        ],
        "categories": [{"id": id, "name": name} for id, name in enumerate(questions.THINGS)],
        "annotations": [
            {"image_id": id, "category_id": kind, "bbox": [0, 0, draw.randrange(1, 64), 9]}
            for id in range(_PHOTOS)
            for kind in draw.choices(range(len(questions.THINGS)), k=_BOXES)
        ],
    }
    Path("instances.json").write_text(json.dumps(annotations))
    rows = (
        {"image": f"photos/{n % 1000}.png", "question": f"w{n // 1000}?", "answer": "yes"}
        for n in range(10_000)
    )
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_checked_run(Path("checked"), 10**6)


def write_checked_run(folder: Path, rows: int) -> None:
    """The final files of a run of `check`, which would take too long to make for real."""
    folder.mkdir()
    draw, source = random.Random(0), Path("texts.jsonl").absolute()
    with source.open("w") as texts, (folder / "answers.jsonl").open("w") as answers:
        for id in range(rows):
            row = {"id": id, "image": f"photos/{id % _PHOTOS}.png", "text": f"A dog by gate {id}."}
            support = round(draw.random(), 4)
            claim = {"text": "dog", "start": 2, "end": 5, "support": support}
            trace = {"mode": "check", "initial": row["text"], "unchecked": None, "added": []}
            trace |= {"claims": [claim | {"supported": support >= 0.5}], "truncated": []}
            trace["usage"] = {"calls": 3, "prompt_tokens": 300, "new_tokens": 9}
            print(json.dumps(row), file=texts)
            print(
                json.dumps(row | {"answer": row["text"], "error": None, "trace": trace}),
                file=answers,
            )
    summary = {"task": "check", "samples": rows, "timings": {"run_seconds": 0}}
    summary |= {
        "settings": {"mode": "check"},
        "source": {"data": str(source), "text_column": "text"},
    }
    (folder / "summary.json").write_text(json.dumps(summary))


@contextmanager
def timed(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{time.perf_counter() - began:7.2f} s  {name}", flush=True)


def time_serving() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    with subprocess.Popen(command("serve", "--port", port), stdout=subprocess.PIPE) as server:
        try:
            with timed("serve, until ready"):
                assert server.stdout
                server.stdout.readline()
            for photo, name in (("small", "first"), ("large", "24 megapixels"), ("small", "again")):
                content = base64.b64encode(Path(f"{photo}.jpg").read_bytes()).decode()
                url = f"data:image/jpeg;base64,{content}"
                with timed(f"a request, {name}"):
                    client.chat.completions.create(
                        model="direct",
                        max_tokens=8,
                        messages=[
                            {
                                "role": "user",
                                "content": [
                                    {"type": "image_url", "image_url": {"url": url}},
                                    {"type": "text", "text": f"{_ASKED} ({name})"},
                                ],
                            }
                        ],
                    )
            schema: Any = {"type": "object", "properties": {"dog": {"type": "boolean"}}}
            schema |= {"required": ["dog"], "additionalProperties": False}
            shaped: Any = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
            for kind in ("text", "json_schema", "json_schema"):
                parts: Any = [{"type": "input_image", "image_url": url}]
                parts.append({"type": "input_text", "text": f"{_ASKED} ({time.time():.0f})"})
                with timed(f"/v1/responses on the same photo, as {kind}"):
                    client.responses.create(
                        model="direct",
                        max_output_tokens=8,
                        input=[{"role": "user", "content": parts}],
                        text=shaped if kind == "json_schema" else openai.omit,
                    )
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the commands whose names begin so, and serve")
    only = parser.parse_args().only
    calls = {name: command(*line.split()) for name, line in _COMMANDS.items()}
    calls |= {name: [sys.executable, "-c", script] for name, script in _SCRIPTS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs()
        for name, call in calls.items():
            if name.startswith(only):
                with timed(name):
                    subprocess.run(call, check=True, stdout=sys.stderr)
        time_serving()
