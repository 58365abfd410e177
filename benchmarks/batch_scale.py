"""`volcano-ray run` on millions of rows, with a tiny model: its waits, and its memory.

    python benchmarks/batch_scale.py 1000000 10000000 --shards 1 100

The rows are shuffled, with a photo for every ten. Each size is run three times: from the start
and from the half, for --seconds of answering each, and then through its last rows to its end.
The rows in between get stand-in answers, through the product's own reader and writer.
"""

import argparse
import io
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import command_line
import numpy as np
import PIL.Image
import psutil
import synthetic

from volcano_ray.batch.blocks import Reader
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import Outcome
from volcano_ray.data.user_input import UserInput
from volcano_ray.runs import resume
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.parts import encode_part, image_stamp, part_name
from volcano_ray.runtime.grouping import BlockSize

_PER_PHOTO, _LEFT_AT_THE_END = 10, 2000
_USAGE = {"calls": 1, "prompt_tokens": 109, "new_tokens": 2}
_TRACE = {"mode": "direct", "truncated": ["answer"], "usage": _USAGE}


def photo_name(number: int) -> str:
    return f"{number % 1000}/{number}.png"


def write_photos(folder: Path, count: int) -> None:
    for number in range(count):
        if not (path := folder / photo_name(number)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            PIL.Image.new("RGB", (32, 32), number).save(content := io.BytesIO(), "PNG")
            path.write_bytes(content.getvalue())


def write_rows(folder: Path, count: int, shards: int) -> None:
    folder.mkdir()
    for shard, rows in enumerate(
        np.array_split(np.random.default_rng(0).permutation(count), shards)
    ):
        with (folder / f"{shard:04}.jsonl").open("w") as file:
            for row in rows.tolist():
                image, question = (
                    photo_name(row // _PER_PHOTO),
                    f"w{row % 800} w{row // 800 % 800}?",
                )
                file.write(f'{{"id": "q{row}", "image": "{image}", "question": "{question}"}}\n')


def fill(source: UserInput, out: Path, until: int) -> None:
    """Stand-in answers for the rows before `until`, a part for each chunk as a real run leaves."""
    folder = RunFolder(str(out))
    backlog = resume.reopen(folder, folder.manifest() or {}, source, next(source.chunks()))
    stamp, digest = cache(image_stamp), cache(lambda image: load_image(image).digest)
    for label, samples in Reader(source, backlog, None).blocks(BlockSize(2**20)):
        some = {row: sample for row, sample in samples.items() if row < until}
        outcomes = [Outcome("w1 w2", None, _TRACE, (digest(*s.images),)) for s in some.values()]
        stamps = {image: stamp(image) for sample in some.values() for image in sample.images}
        folder.write(part_name(label.chunk, f"{until}"), [encode_part(some, outcomes, stamps, 1.0)])
        if len(some) < len(samples):
            return


def watch(command: list[str], out: Path, seconds: float | None) -> dict[str, float]:
    """Until the command ends, or has answered for `seconds`."""

    def parts() -> set[Path]:
        return set(out.glob("parts/*.parquet"))

    before = parts()
    began, driver = time.monotonic(), psutil.Popen(command, stdout=sys.stderr)
    figures = {"driver_megabytes": 0.0, "largest_helper_megabytes": 0.0}
    first = None
    while driver.poll() is None and not (first and seconds and time.monotonic() > first + seconds):
        with suppress(psutil.Error, OSError, StopIteration):
            figures["driver_megabytes"] = peak_megabytes(driver)
            if not first and parts() - before:
                first = time.monotonic()
            for child in driver.children(recursive=True) if first else ():
                if "RunWorker" not in " ".join(child.cmdline()):
                    largest = max(figures["largest_helper_megabytes"], peak_megabytes(child))
                    figures["largest_helper_megabytes"] = largest
        time.sleep(1 if first else 0.1)
    if driver.poll() is None:
        driver.send_signal(signal.SIGINT)
    elif driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    driver.wait()
    assert first
    return {"first_answer_seconds": first - began, "seconds": time.monotonic() - began, **figures}


def peak_megabytes(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def measure(folder: Path, count: int, shards: int, seconds: float) -> Iterator[dict[str, Any]]:
    rows, out = folder / f"rows-{count}-{shards}", folder / f"out-{count}-{shards}"
    write_photos(folder / "photos", count // _PER_PHOTO)
    write_rows(rows, count, shards)
    command = command_line.command(
        *("run", rows, "--images", folder / "photos", "--out", out, "--model", folder / "model"),
        *("--mode", "direct", "--max-new-tokens", 2, "--threads", 1, "--replicas", 1),
    )
    source = UserInput(str(rows), images=str(folder / "photos"))
    yield {"from": "start", **watch(command, out, seconds)}
    fill(source, out, count // 2)
    yield {"from": "half", **watch(command, out, seconds)}
    fill(source, out, count - _LEFT_AT_THE_END)
    figures = watch(command, out, None)
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["samples"], summary["failed"]) == (count, 0)
    yield {"from": "end", **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--shards", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--runs", type=int, default=3, help="only the first so many of the three")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        synthetic.save_toy(Path(scratch, "model"))
        for count in arguments.counts:
            for shards in arguments.shards:
                runs = measure(Path(scratch), count, shards, arguments.seconds)
                for figures in islice(runs, arguments.runs):
                    print(json.dumps({"rows": count, "shards": shards, **figures}), flush=True)
