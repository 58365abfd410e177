import asyncio
import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support.data import chat, encoded, photo
from tests.support.engines import (
    Recorder,
    complete,
    complete_in_order,
    fixed,
    ids_of,
    slots_in_use,
    small_engine,
)
from volcano_ray import Image, InputError, MethodSettings, Replica
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.core.errors import SampleError, VolcanoError
from volcano_ray.core.sample import Sample
from volcano_ray.engine import hardware
from volcano_ray.engine import model_runner as runner

ASKED = chat(photo(0), "Is there a dog?")


@pytest.fixture(params=[False, True], ids=["in turn", "planning ahead"])
def engine(toy_folder, request):
    return small_engine(toy_folder, 20_000, plans_ahead=request.param)


@pytest.mark.parametrize("model", ["llava", "smolvlm"])
def test_an_image_is_encoded_and_prefilled_once(request, model):
    replica = request.getfixturevalue(model)
    replica.generator.clear_caches()
    before = Counter(replica.counters())
    settings = MethodSettings(
        mode="volcano+rvd", max_new_tokens=3, max_rounds=2, decide="both-orders"
    )

    async def ask_all():
        things = ("dog", "cat", "cup", "bus", "tie", "dog")
        chats = [chat(photo(1), "Describe it.", "A cow.", f"Is there a {t}?") for t in things]
        return await asyncio.gather(*(replica.answer(each, settings) for each in chats))

    calls = sum(answer.trace["usage"]["calls"] for answer in asyncio.run(ask_all()))
    counted = Counter(replica.counters()) - before
    assert counted["requests"] == calls >= 18
    assert counted["vision_passes"] == 1
    assert counted["image_tokens"] == (576 if model == "llava" else 64)
    assert counted["repeated_requests"] >= 3


def test_prefixes_survive_between_stages_when_the_pool_is_far_too_small(llava_folder):
    replica = Replica(llava_folder, dtype="float32", device="cpu", kv_memory=4000 * 512)
    settings = MethodSettings(mode="volcano", max_new_tokens=8, max_rounds=1)

    async def ask_all():
        chats = [
            chat(photo(n), f"Is there a {t}?") for n in range(24) for t in ("dog", "cat", "cup")
        ]
        await asyncio.gather(*(replica.answer(each, settings) for each in chats))

    asyncio.run(ask_all())
    assert replica.generator.core.scheduler.tree.evicted_tokens > 10_000
    assert replica.counters()["vision_passes"] == 24
    assert replica.counters()["image_tokens"] == 24 * 576


def test_identical_work_is_done_once(engine):
    together = complete(engine, fixed(5, ASKED), fixed(5, ASKED))
    assert together == complete(engine, fixed(5, ASKED)) * 2
    assert engine.counters.generated_tokens == 5


def test_images_that_differ_in_one_pixel_share_nothing(engine):

    picture = PIL.Image.open(io.BytesIO(photo(0).data))
    picture.putpixel((63, 47), (1, 2, 3))
    complete(engine, fixed(1, ASKED), fixed(1, chat(Image(encoded(picture)), ASKED.question)))
    assert engine.counters.vision_passes == 2


def test_tokens_stream_before_the_end_and_add_up_to_the_text(engine):
    heard = []
    request = replace(
        fixed(200, ASKED), on_token=lambda t: heard.append((t, engine.counters.steps))
    )
    (done,) = complete(engine, request)
    assert tuple(token for token, _ in heard) == done.tokens
    assert "".join(token.text for token in done.tokens).strip() == done.text
    assert heard[0][1] < engine.counters.steps


def test_cancelling_frees_the_work_but_not_a_twin_s(engine):
    async def scenario():
        started = asyncio.Event()
        doomed = [
            asyncio.create_task(engine.generate(replace(each, on_token=lambda _: started.set())))
            for each in (fixed(3000, ASKED), fixed(300, ASKED))
        ]
        twin = asyncio.create_task(engine.generate(fixed(300, ASKED)))
        await started.wait()
        for task in doomed:
            task.cancel()
        return await twin

    assert asyncio.run(scenario()).new_tokens == 300
    assert slots_in_use(engine) == 0
    assert engine.counters.generated_tokens < 600


def test_a_higher_priority_finishes_first(toy_folder):
    engine, order = small_engine(toy_folder, 5000, contexts=1), []

    async def ask(count, priority):
        await engine.generate(replace(fixed(count, ASKED), priority=priority))
        order.append(priority)

    async def scenario():
        await asyncio.gather(ask(200, 0), ask(201, 0), ask(202, 5))

    asyncio.run(scenario())
    assert order == [5, 0, 0]


def test_a_short_request_does_not_wait_for_a_long_one(engine):
    async def scenario():
        long = asyncio.create_task(engine.generate(fixed(3000, ASKED)))
        await engine.generate(fixed(3, ASKED))
        assert not long.done()
        long.cancel()

    asyncio.run(scenario())


def test_a_seed_fixes_the_draws_in_any_batch(engine):
    seeded = [fixed(12, ASKED, temperature=1.0, top_p=0.95, seed=seed) for seed in range(6)]
    together = [ids_of(done) for done in complete(engine, *seeded, fixed(12, ASKED))]
    engine.clear_caches()
    assert [ids_of(complete(engine, each)[0]) for each in seeded] == together[:6]
    assert len(set(map(tuple, together))) == 7


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1.0, [0.1, 0.5, 0.1, 0.3]),
        (1.0, 0.7, [0, 0.625, 0, 0.375]),
        (0.5, 1.0, [1 / 36, 25 / 36, 1 / 36, 9 / 36]),
        (1.0, 0.0, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(engine, temperature, top_p, expected):
    def blend(logits, _):
        chances = torch.zeros_like(logits[0])
        chances[:, :4] = torch.tensor([0.1, 0.5, 0.1, 0.3])
        return chances.log()

    sampling = {"temperature": temperature, "top_p": top_p, "blend": blend}
    done = complete(engine, *(fixed(50, ASKED, seed=seed, **sampling) for seed in range(60)))
    counts = Counter(id for each in done for id in ids_of(each))
    assert [counts[id] / 3000 for id in range(4)] == pytest.approx(expected, abs=0.03)
    assert all(counts[id] == 0 for id in range(4) if expected[id] == 0)


def test_log_probabilities(engine):
    request = fixed(4, ASKED, blend=Recorder(), logprobs=3)
    (done,) = complete(engine, request)
    for token, logits in zip(done.tokens, request.blend.steps, strict=True):
        best = logits.log_softmax(0).topk(3)
        assert [id for id, _ in token.alternatives] == best.indices.tolist()
        assert token.logprob == pytest.approx(best.values[0].item(), abs=1e-5)


def test_the_end_token_stops_and_the_context_s_end_is_reported(engine):
    def says_the_end(logits, _):
        return logits[0].index_fill(1, torch.tensor([2]), 1e9), None

    (ended,) = complete(engine, Request((ASKED,), Sampling(max_new_tokens=9), says_the_end))
    assert (ended.finish, ended.new_tokens, ended.text) == ("stop", 1, "")
    (cut,) = complete(engine, fixed(50, chat(None, "dog " * 4040)))
    assert (cut.finish, cut.prompt_tokens + cut.new_tokens) == ("length", 4096)


@pytest.mark.parametrize(
    ("bad", "kind", "cause"),
    [
        (fixed(1, chat(None, "dog " * 5000)), SampleError, r"too long: 5,0\d\d tokens.*4,096"),
        (fixed(1, chat(None, "x" * 10**7)), SampleError, "too long: 10,000,000 characters"),
        (fixed(1, chat(None, "dog " * 700)), SampleError, "raise --kv-memory"),
        (fixed(900, ASKED), SampleError, "raise --kv-memory"),
        (fixed(1, chat(Image(b"junk", "a.jpg"), "?")), SampleError, "cannot decode image a.jpg"),
        (fixed(1, ASKED, blend=lambda logits, _: 1 / 0), ZeroDivisionError, "division"),
        (
            fixed(1, ASKED, blend=lambda logits, _: (logits[0] * torch.nan, None)),
            FloatingPointError,
            "not finite",
        ),
    ],
)
def test_a_bad_request_fails_alone(toy_folder, bad, kind, cause):
    engine = small_engine(toy_folder, 600)

    async def both():
        good = asyncio.create_task(engine.generate(fixed(20, ASKED)))
        with pytest.raises(kind, match=cause):
            await engine.generate(bad)
        return await good

    assert asyncio.run(both()).new_tokens == 20
    assert slots_in_use(engine) == 0


def test_a_failed_step_leaves_no_spoilt_cache(engine, toy, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(engine.core.runner.decoder, "forward", out_of_memory)
        with pytest.raises(MemoryError):
            complete(engine, fixed(8, ASKED))
    assert complete(engine, fixed(8, ASKED)) == complete(toy.generator, fixed(8, ASKED))


def test_a_failure_reaches_a_request_whose_last_step_is_in_flight(toy_folder, monkeypatch):
    engine = small_engine(toy_folder, 1000, plans_ahead=True)
    monkeypatch.setattr(runner, "sample_tokens", lambda *_: (torch.zeros(2).long(), lambda: 1 / 0))

    async def both():
        await engine.prompt(ASKED)
        answers = (engine.generate(fixed(count, ASKED)) for count in (1, 9))
        return await asyncio.gather(*answers, return_exceptions=True)

    assert list(map(type, asyncio.run(both()))) == [ZeroDivisionError] * 2
    assert slots_in_use(engine) == 0


@pytest.mark.parametrize("slots", [300, 5000])
def test_planning_ahead_changes_no_answer(toy_folder, toy, slots):
    chats = [chat(photo(n % 2), f"Is there a {t}?") for n, t in enumerate(("dog", "cat", "cup"))]
    words = complete(toy.generator, fixed(12, chats[0]))[0].text.split()
    requests = [
        Request((chats[0],), Sampling(max_new_tokens=30, stop=(words[5],))),
        Request((chats[1],), Sampling(max_new_tokens=140)),
        fixed(1, chats[2]),
        fixed(125, chats[2], temperature=1.0, top_p=0.9),
        fixed(9, chats[0], chat(None, "Why?"), blend=lambda logits, _: (logits.mean(0), None)),
    ]
    engine = small_engine(toy_folder, slots, step_tokens=40, plans_ahead=True)
    ahead = complete_in_order(engine, *requests)
    assert ahead == complete(toy.generator, *requests)
    assert ahead[0].finish == "stop"
    assert engine.counters.generated_tokens == sum(done.new_tokens for done in ahead)
    assert bool(engine.counters.preemptions) == (slots < 5000)
    assert slots_in_use(engine) == 0


def test_an_engine_that_keeps_failing_stops_the_run(toy_folder, monkeypatch):
    replica = Replica(toy_folder, device="cpu")
    monkeypatch.setattr(replica.generator.core.runner.decoder, "forward", lambda *_: 1 / 0)

    def answer():
        sample = Sample.from_row(0, {"question": "Why?"})
        return asyncio.run(replica.answer_samples([sample], MethodSettings()))[0]

    assert [answer().error, answer().error] == ["ZeroDivisionError: division by zero"] * 2
    with pytest.raises(VolcanoError, match="keeps failing"):
        answer()


def test_ask_takes_pillow_images_and_arrays(toy):
    picture = PIL.Image.open(io.BytesIO(photo(0).data))
    given = (photo(0).data, picture, np.asarray(picture), [picture])
    (text,) = {toy.ask(each, "Why?", max_new_tokens=8).text for each in given}
    assert text != toy.ask(photo(1).data, "Why?", max_new_tokens=8).text


def test_ask_works_from_threads_and_inside_a_running_loop(toy):
    def ask(seed):
        return toy.ask(photo(seed).data, "Is there a dog?", mode="direct", max_new_tokens=6).text

    async def as_in_a_notebook():
        return [ask(seed) for seed in range(6)]

    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(ask, range(6)))
    toy.generator.clear_caches()
    assert asyncio.run(as_in_a_notebook()) == together


def test_the_dtype_follows_the_hardware(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    for has_16_bits, on_cpu, on_gpu in (
        (True, "bfloat16", "bfloat16"),
        (False, "float32", "float16"),
    ):
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda has=has_16_bits: {"avx512_bf16": has}
        )
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda _, has=has_16_bits: (7 + has, 5)
        )
        assert (hardware.choose_dtype("auto", cpu), hardware.choose_dtype("auto", cuda)) == (
            on_cpu,
            on_gpu,
        )


def test_a_pool_larger_than_memory_is_refused(toy):
    with pytest.raises(InputError, match="--kv-memory must lie between"):
        Replica(**asdict(toy.settings) | {"kv_memory": "900TB"})
