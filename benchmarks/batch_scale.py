"""`volcano-ray run` on more and more rows, with a tiny model: time, and the driver's memory.

python benchmarks/batch_scale.py 10000 100000

The rows are shuffled. One photo has 5,000 questions and the others 20. It and half of
the others are embedded.
"""

import argparse
import base64
import io
import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import command_line
import PIL.Image
import psutil
import synthetic

_PER_PHOTO, _ON_THE_FIRST = 20, 5000
_PADDING = bytes(30_000)  # after an embedded file's end, so that holding them would show


def write_rows(folder: Path, count: int) -> Path:
    first = min(_ON_THE_FIRST, count // 2)
    rows = list(range(count))
    random.Random(0).shuffle(rows)
    images: dict[int, str] = {}
    with (folder / "questions.jsonl").open("w") as file:
        for row in rows:
            photo = 0 if row < first else 1 + row // _PER_PHOTO
            if photo not in images:
                PIL.Image.new("RGB", (32, 32), photo).save(content := io.BytesIO(), "PNG")
                (folder / f"{photo}.png").write_bytes(content.getvalue())
                text = base64.b64encode(content.getvalue() + _PADDING).decode()
                images[photo] = (
                    f"data:image/png;base64,{text}" if photo % 2 == 0 else f"{photo}.png"
                )
            question = f"w{row % 800} w{row // 800}?"
            print(json.dumps({"id": row, "image": images[photo], "question": question}), file=file)
    return folder / "questions.jsonl"


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        file, model = write_rows(folder, count), synthetic.save_toy(folder / "model")
        command = command_line.command(
            *("run", file, "--model", model, "--out", folder / "out"),
            *("--max-new-tokens", 2, "--threads", 1, "--replicas", 1),
        )
        began, driver, peak = time.monotonic(), psutil.Popen(command, stdout=sys.stderr), 0
        while driver.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, driver.memory_info().rss)
            time.sleep(0.2)
        seconds, summary = (
            time.monotonic() - began,
            json.loads((folder / "out/summary.json").read_text()),
        )
        return {
            "rows": summary["samples"],
            "failed": summary["failed"],
            "input_megabytes": file.stat().st_size / 2**20,
            "seconds": seconds,
            "answering_microseconds_a_row": 1e6 * summary["timings"]["answering_seconds"] / count,
            "driver_megabytes": peak / 2**20,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    print(json.dumps([measure(count) for count in parser.parse_args().counts], indent=2))
