"""How long a GPU would wait for the engine's Python. The GPU is simulated, by sleeping.

    python benchmarks/host_time.py pope-loop --photos 500

Prompts have the 7B model's lengths, steps a GPU's size, and the pool an H100's. Each step sleeps
for as long as a perfect H100 would take. Tokens are random, and kernel launches are left out.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import questions
import synthetic
import workloads

from volcano_ray.core.settings import ModelSettings
from volcano_ray.engine.core import EngineCore
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.hardware import TRITON_LIMITS
from volcano_ray.engine.scheduling.plan import plan
from volcano_ray.engine.scheduling.scheduler import Counters, Step
from volcano_ray.engine.scheduling.sequence import SampledToken
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint

# At 798 TFLOP/s and 3 TB/s.
_TOKEN_SECONDS, _WEIGHTS_SECONDS, _KEY_SECONDS = 13e9 / 798e12, 13.5e9 / 3e12, 2**19 / 3e12


class SleepingRunner:
    capacity = 110_000

    def __init__(self) -> None:
        self.counters, self._draw = Counters(), random.Random(0)
        self.seconds = self._busy_until = 0.0

    def launch(
        self, step: Step, while_busy: Callable[[], None]
    ) -> Callable[[], list[SampledToken]]:
        packed = plan(step)
        self.counters.steps += 1
        self.counters.computed_tokens += len(packed.ids)
        products = max(_WEIGHTS_SECONDS, len(packed.ids) * _TOKEN_SECONDS)
        self.seconds += (seconds := products + len(packed.key_slots) * _KEY_SECONDS)
        self._busy_until = due = max(self._busy_until, time.perf_counter()) + seconds
        ids = self._draw.choices(range(1000, 32000), k=len(step.sampled_rows))
        while_busy()

        def read() -> list[SampledToken]:
            time.sleep(max(0, due - time.perf_counter()))
            return list(map(SampledToken, ids))

        return read


def measure(name: str, photos: int, scratch: Path) -> dict[str, float]:
    (config := synthetic.config("7b")).save_pretrained(scratch)
    synthetic.write_processor(scratch, config)
    settings, runner = ModelSettings(model=str(scratch)), SleepingRunner()
    family, thread = family_of(open_checkpoint(settings), settings), ThreadPoolExecutor(1)
    engine = Engine(family, EngineCore(family, cast(Any, runner), TRITON_LIMITS, thread))
    asked = questions.for_photos(name, questions.generate_photos(scratch, photos))
    gc.freeze()
    began = time.thread_time()
    timing = workloads.run(workloads.Workload(name, asked), engine)
    return {
        "questions": len(asked),
        "steps": runner.counters.steps,
        "computed_tokens": runner.counters.computed_tokens,
        "simulated_gpu_seconds": runner.seconds,
        "waiting_seconds": timing.seconds - runner.seconds,
        "callers_thread_seconds": time.thread_time() - began,
        "engine_thread_seconds": thread.submit(time.thread_time).result(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.LENGTHS)
    parser.add_argument("--photos", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(arguments.workload, arguments.photos, Path(folder)), indent=2))
