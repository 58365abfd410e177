"""Scale and soak tests, run by `make test-slow`."""

import asyncio
import json
import random

import pytest

from tests.support.cluster import answers_in, ray_head
from tests.support.data import chat, photo
from tests.support.engines import complete, fixed, slots_in_use, small_engine
from tests.support.processes import python
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.methods.rvd import AdaptiveBlend

pytestmark = pytest.mark.slow


def test_memory_is_flat_from_1_000_to_100_000_questions():
    small, large = json.loads(python("benchmarks/scale.py", 1000, 100_000))
    print(small, large)
    assert (large["questions"], large["vision_passes"]) == (100_000, 10_000)
    assert large["resident_megabytes"] < small["resident_megabytes"] + 100


def test_ten_thousand_shuffled_rows_come_out_once_and_in_order(toy_folder, tmp_path):
    for number in range(501):
        (tmp_path / f"{number}.png").write_bytes(photo(number).data)
    rows = [
        {"id": n, "image": f"{min(n // 16, 500)}.png", "question": f"w{n % 700}?"}
        for n in range(10_000)
    ]
    random.Random(0).shuffle(rows)
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    with ray_head("--num-cpus=2", "--num-gpus=0") as head:
        options = ["--model", toy_folder, "--max-new-tokens", 4, "--out", tmp_path / "out"]
        summary = head.summary("run", tmp_path / "rows.json", *options)
    assert summary["counters"]["vision_passes"] == 501
    assert [row["id"] for row in answers_in(tmp_path / "out")] == [row["id"] for row in rows]


def test_random_traffic_on_a_small_pool_changes_no_answer(toy_folder):
    draw, engine = random.Random(0), small_engine(toy_folder, 900, step_tokens=64)

    def request():
        image, question = (
            photo(draw.randrange(30)),
            f"w{draw.randrange(5)} " * draw.randrange(1, 20),
        )
        if draw.random() < 0.7:
            return Request(
                (chat(image, question),), Sampling(max_new_tokens=draw.randrange(1, 400))
            )
        contexts = chat(image, "Hi", "A dog", question), chat(image, question), chat(None, question)
        return fixed(draw.randrange(1, 150), *contexts, blend=AdaptiveBlend(2))

    requests, results = [request() for _ in range(300)], {}
    waiting = iter(enumerate(requests))

    async def client():
        for index, asked in waiting:
            task = asyncio.create_task(engine.generate(asked))
            if index % 5:
                results[index] = await task
            else:
                await asyncio.sleep(draw.random() / 10)
                task.cancel()

    async def traffic():
        await asyncio.gather(*(client() for _ in range(32)))

    asyncio.run(traffic())
    assert slots_in_use(engine) == 0
    assert engine.counters.preemptions > 10
    calm = complete(small_engine(toy_folder, 200_000), *requests)
    near_ties = sum(done.text != calm[index].text for index, done in results.items())
    assert near_ties <= 3
