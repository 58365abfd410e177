"""The API under load beside the bare engine, and its latency idle and beside a batch job.

python benchmarks/online.py PHOTOS
"""

import argparse
import asyncio
import base64
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import aiohttp
import command_line
import numpy as np
import psutil
import questions

from volcano_ray import Conversation, MethodSettings, Replica, Turn
from volcano_ray.core.images import load_image

CLIENTS, PHOTOS, NEW_TOKENS, JOB_PHOTOS = 64, 8, 64, 500
COMMAND = command_line.command()
# Takes a photo, a question, a token limit and whether to leave. Gives the tokens of a whole answer.
Client = Callable[[Path, str, int, bool], Awaitable[int]]


async def crowd(client: Client, photos: list[Path]) -> dict[str, float]:
    """Every fifth client leaves at its first token. Only whole answers' tokens are counted."""
    await client(photos[PHOTOS], "What is this?", 4, False)
    asked = "Describe the image in detail, and say whether it has a {}.".format
    began = time.perf_counter()

    async def one(n: int) -> tuple[int, float]:
        tokens = await client(
            photos[n % PHOTOS], asked(questions.THINGS[n // PHOTOS]), NEW_TOKENS, n % 5 == 0
        )
        return tokens, time.perf_counter() - began

    done = await asyncio.gather(*map(one, range(CLIENTS)))
    tokens, seconds = sum(t for t, _ in done), time.perf_counter() - began
    return {"tokens": tokens, "tokens_per_second": tokens / seconds} | spread(
        [s for t, s in done if t]
    )


def spread(seconds: list[float]) -> dict[str, float]:
    return {f"p{share}": float(np.percentile(seconds, share)) for share in (50, 95)}


def bare(model: str | None, photos: list[Path]) -> dict[str, float]:
    replica = Replica(model)

    async def client(photo: Path, question: str, tokens: int, leaves: bool) -> int:
        chat = Conversation((Turn("user", question, (load_image(photo),)),))
        settings = MethodSettings(mode="direct", max_new_tokens=tokens)
        leave = (lambda *_: answering.cancel()) if leaves else None
        answering: Any = asyncio.create_task(replica.answer(chat, settings, on_token=leave))
        await asyncio.wait([answering])
        return 0 if leaves else answering.result().trace["usage"]["new_tokens"]

    return asyncio.run(crowd(client, photos))


def over_http(session: aiohttp.ClientSession, port: int) -> Client:
    """Not the openai client: the load shares the server's cores, and that one parses slowly."""

    async def client(photo: Path, question: str, tokens: int, leaves: bool) -> int:
        url = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": question},
        ]
        body = {"model": "direct", "messages": [{"role": "user", "content": parts}], "stream": True}
        body |= {"max_tokens": tokens, "stream_options": {"include_usage": True}}
        async with session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body) as reply:
            reply.raise_for_status()
            if leaves:
                return 0
            usage = (await reply.read()).split(b"data: ")[-2]
        return json.loads(usage)["usage"]["completion_tokens"]

    return client


async def one_by_one(client: Client, photos: list[Path]) -> dict[str, float]:
    """Sixteen tokens about a photo that the service has not seen."""
    seconds = []
    for photo in photos:
        began = time.perf_counter()
        await client(photo, questions.OPEN_QUESTIONS[0], 16, False)
        seconds.append(time.perf_counter() - began)
        await asyncio.sleep(0.5)
    return spread(seconds)


@contextmanager
def running(arguments: list[str], ready: str) -> Iterator[subprocess.Popen[str]]:
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *arguments], **options) as process:
        try:
            if not any(ready in line for line in process.stdout or ()):
                sys.exit(f"`volcano-ray {arguments[0]}` did not start")
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()


async def served(arguments: argparse.Namespace, photos: list[Path]) -> dict[str, Any]:
    async with aiohttp.ClientSession() as session:
        return await _served(arguments, photos, over_http(session, arguments.port))


def cpu_seconds(server: int) -> float:
    """Of the service's processes, all but the replica."""
    processes = [psutil.Process(server), *psutil.Process(server).children(recursive=True)]
    return sum(sum(p.cpu_times()[:2]) for p in processes if ":model" not in "".join(p.cmdline()))


async def _served(
    arguments: argparse.Namespace, photos: list[Path], client: Client
) -> dict[str, Any]:
    port, model = arguments.port, ["--model", arguments.model] if arguments.model else []
    with running(["serve", "--port", str(port), "--replicas", "1", *model], "Ready") as server:
        rest, before = photos[2 * PHOTOS + 2 :], cpu_seconds(server.pid)
        results: dict[str, Any] = {
            "crowds": [await crowd(client, photos[at:]) for at in (0, PHOTOS + 1)],
            "cpu_seconds_beside_the_replica": cpu_seconds(server.pid) - before,
            "idle": await one_by_one(client, rest[: arguments.requests]),
        }
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as out:
            questions.generate_photos(Path(folder), JOB_PHOTOS)
            job = ["run", folder, "--question", "Why?", "--pool", "default", "--out", out]
            with running(job, "Run folder") as batch:
                await asyncio.sleep(15)  # until its work has reached the replica
                later = rest[arguments.requests : 2 * arguments.requests]
                results["beside_a_batch_job"] = await one_by_one(client, later)
                if batch.poll() is not None:
                    sys.exit(f"the batch job ended too early: {''.join(batch.stdout or ())}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--port", type=int, default=8123)
    parser.add_argument("--requests", type=int, default=10, help="for each latency")
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))

    def time_bare(first: int) -> dict[str, float]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(bare, arguments.model, photos[first:]).result()

    # Before and after, so that a drifting machine favours neither, and with no Ray running.
    before, results = time_bare(0), asyncio.run(served(arguments, photos))
    results["bare"] = [before, time_bare(PHOTOS + 1)]
    ours, theirs = (sum(r["tokens_per_second"] for r in results[k]) for k in ("crowds", "bare"))
    print(json.dumps({"share_of_bare": ours / theirs, **results}, indent=2))
