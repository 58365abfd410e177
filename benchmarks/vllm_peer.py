"""vLLM as a Generator. It needs an environment of its own, so it runs as a child process.

Each stage's request joins vLLM's running batch as soon as it is made, and prefix caching is on.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import workloads
from workloads import Timing, Workload

from volcano_ray.core.chat import Completion, Image, Request
from volcano_ray.core.images import decode
from volcano_ray.core.settings import ModelSettings

_MOST_LOGPROBS = 5


@contextmanager
def started(
    python: str, settings: ModelSettings, options: dict[str, Any], warm_up: Workload
) -> Iterator[Callable[[Workload], Timing]]:
    """Gives a function that times a workload from empty caches. Between calls, vLLM sleeps."""
    threads = os.cpu_count() or 1
    environment = {
        "OMP_NUM_THREADS": str(threads),  # or vLLM leaves a core unused
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    if (openmp := Path(python).parents[1] / "lib" / "libiomp5.so").exists():
        environment["LD_PRELOAD"] = str(openmp)
    ours, theirs = Pipe()
    command, inherited = [python, __file__, str(theirs.fileno())], [theirs.fileno()]
    child = subprocess.Popen(
        command, env=environment | os.environ, stdout=sys.stderr, pass_fds=inherited
    )
    theirs.close()

    def timed(workload: Workload) -> Timing:
        ours.send(workload)
        return ours.recv()

    with child, ours:
        ours.send((settings, options))
        timed(warm_up)
        yield timed


class VllmPeer:
    def __init__(self, settings: ModelSettings, options: dict[str, Any]) -> None:
        from transformers import AutoProcessor
        from vllm import LLM

        defaults: dict[str, Any] = {
            "max_num_seqs": 256,
            "max_model_len": 2048,
            "enable_prefix_caching": True,
            "limit_mm_per_prompt": {"image": 1},
        }
        if settings.device == "cpu":
            defaults |= {"block_size": 32, "skip_mm_profiling": True}
        if "SmolVLM" in str(settings.model):
            defaults["mm_processor_kwargs"] = {"do_image_splitting": settings.tiles}
        self._llm = LLM(settings.model, dtype=settings.dtype, **defaults | options)
        self._processor = AutoProcessor.from_pretrained(settings.model)
        self._pictures: dict[Image, Any] = {}
        self._results: dict[str, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._stepping: asyncio.Task[None] | None = None

    def clear_caches(self) -> None:
        self._pictures.clear()
        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()

    async def generate(self, request: Request) -> Completion:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        (chat,) = request.contexts
        (image,) = chat.images
        if image not in self._pictures:
            self._pictures[image] = decode(image)
        messages = [
            {
                "role": turn.role,
                "content": [
                    *({"type": "image"} for _ in turn.images),
                    {"type": "text", "text": turn.text},
                ],
            }
            for turn in chat.turns
        ]
        prompt = {
            "prompt": self._processor.apply_chat_template(messages, add_generation_prompt=True),
            "multi_modal_data": {"image": self._pictures[image]},
            "multi_modal_uuids": {"image": [image.digest]},
        }
        sampling = SamplingParams(
            temperature=0,
            max_tokens=request.sampling.max_new_tokens,
            ignore_eos=request.sampling.ignore_eos,
            logprobs=_MOST_LOGPROBS if request.continuations else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        id = str(next(self._ids))
        self._results[id] = result = asyncio.get_running_loop().create_future()
        self._llm.llm_engine.add_request(id, prompt, sampling)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        await asyncio.wait([result, self._stepping], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            self._stepping.result()  # raises what stopped it
        output = result.result().outputs[0]
        if request.continuations:
            found = {each.decoded_token: each.logprob for each in output.logprobs[0].values()}
            scores = tuple(found.get(f" {text}", -math.inf) for text in request.continuations)
            return Completion("", "stop", 0, 0, scores=scores)
        return Completion(output.text.strip(), output.finish_reason, 0, len(output.token_ids))

    async def _step(self) -> None:
        while self._results:
            for output in self._llm.llm_engine.step():
                if output.finished:
                    self._results.pop(output.request_id).set_result(output)
            for _ in range(4):  # lets each finished stage make its next request
                await asyncio.sleep(0)


def _serve(parent: Connection) -> None:
    peer = VllmPeer(*parent.recv())
    with suppress(EOFError):
        while workload := parent.recv():
            peer.clear_caches()
            parent.send(workloads.run(workload, peer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
