"""Time per token and memory as the number of questions grows, on a tiny random model.

The model costs so little that the engine's own bookkeeping shows.

    python benchmarks/scale.py 1000 10000 100000
"""

import argparse
import asyncio
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import PIL.Image
import psutil
import questions
import synthetic

from volcano_ray import Conversation, Image, MethodSettings, Replica, Turn

_PER_IMAGE, _IMAGES_IN_FLIGHT = 10, 50
_SETTINGS = MethodSettings(mode="direct", max_new_tokens=8)


def answer_all(replica: Replica, numbers: Iterator[int]) -> None:
    async def lane() -> None:
        for number in numbers:
            file = io.BytesIO()
            PIL.Image.new("RGB", (32, 32), number).save(file, "BMP")
            images = (Image(file.getvalue()),)
            chats = (
                Conversation((Turn("user", t, images),)) for t in questions.THINGS[:_PER_IMAGE]
            )
            await asyncio.gather(*(replica.answer(chat, _SETTINGS) for chat in chats))

    async def everything() -> None:
        await asyncio.gather(*(lane() for _ in range(_IMAGES_IN_FLIGHT)))

    asyncio.run(everything())


def measure(counts: list[int]) -> list[dict[str, float]]:
    """One engine for all the counts, with a pool that the first of them fills."""
    with tempfile.TemporaryDirectory() as folder:
        synthetic.save_toy(Path(folder))
        replica = Replica(folder, device="cpu", dtype="float32", kv_memory="12MB")
    answer_all(replica, iter(range(2**23, 2**23 + 200)))
    results, first = [], 0
    for count in counts:
        before, started = replica.counters(), time.perf_counter()
        answer_all(replica, iter(range(first, first := first + count // _PER_IMAGE)))
        seconds = time.perf_counter() - started
        counted = {name: value - before[name] for name, value in replica.counters().items()}
        results.append(
            {
                "questions": counted["requests"],
                "vision_passes": counted["vision_passes"],
                "microseconds_per_token": 1e6 * seconds / counted["computed_tokens"],
                "resident_megabytes": psutil.Process().memory_info().rss / 2**20,
            }
        )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    print(json.dumps(measure(parser.parse_args().counts), indent=2))
