"""In float32 the engine gives transformers' logits, whatever else it is doing."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.support.data import SMOLVLM, chat, photo
from tests.support.engines import (
    Recorder,
    assert_matches,
    complete,
    complete_in_order,
    fixed,
    ids_of,
    slots_in_use,
    small_engine,
)
from tests.support.oracle import SmolVlmOracle
from volcano_ray import Conversation, Image, MethodSettings, Replica, Turn, VolcanoError
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.data import built_in
from volcano_ray.methods.rvd import AdaptiveBlend, FixedBlend

CAT, COFFEE = Image(built_in.photo("cat")), Image(built_in.photo("coffee"))
HISTORY = ("Describe the image.", "A dog sleeps beside a red bicycle, next to a tall green door.")
# With no instructions for bfloat16, transformers takes minutes.
has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
slow_if_emulated = (lambda test: test) if has_bfloat16 else pytest.mark.slow


def three_contexts(image, question):
    return chat(image, *HISTORY, question), chat(image, question), chat(None, question)


def mixed_cases(length):
    """(contexts, RVD's settings or None, new tokens), with shared images, prefixes and prompts."""
    later_image = (
        Turn("user", "Hi", (CAT,)),
        Turn("assistant", "Hello."),
        Turn("user", "And?", (COFFEE,)),
    )
    plain = [
        chat(CAT, "Is there a dog?"),
        chat(CAT, "Is there a dog?"),
        chat(CAT, "Is there a cat in the image?"),
        chat(COFFEE, "Is there a dog?"),
        chat(COFFEE, *HISTORY, "Is there a dog?"),
        chat(COFFEE, "Décris l'image. 画像 😀\n\n  ok", system="Be brief."),
        chat(None, "What is the capital of France?"),
        chat([COFFEE, CAT], "Compare them."),
        Conversation(later_image),
    ]
    cases = [((each,), None, length - index) for index, each in enumerate(plain)]
    cases.append((three_contexts(CAT, "What animal is it?"), {"beta": 2.0}, length))
    cases.append((three_contexts(COFFEE, "Is there a dog?"), {"beta": 40.0}, length))
    cases.append((three_contexts(COFFEE, "What is there?"), {"alpha": 0.3}, length))
    return cases


def check(engine, oracle, cases):
    requests = []
    for contexts, rvd, count in cases:
        blend = None
        if rvd and "alpha" in rvd:
            blend, contexts = FixedBlend(rvd["alpha"]), contexts[:2]
        elif rvd:
            blend = AdaptiveBlend(rvd["beta"])
        requests.append(fixed(count, *contexts, blend=Recorder(blend)))
    completions = complete_in_order(engine, *requests)
    for (contexts, rvd, _), request, done in zip(cases, requests, completions, strict=True):
        if rvd:
            expected, alphas = oracle.rvd(*contexts, ids_of(done), **rvd)
            assert [token.note for token in done.tokens] == pytest.approx(alphas, abs=2e-4)
        else:
            expected = oracle.logits(contexts[0], ids_of(done))
        assert_matches(request.blend, done, expected)
    assert slots_in_use(engine) == 0


@pytest.fixture(params=["llava", "smolvlm"])
def pair(request):
    return request.getfixturevalue(request.param), request.getfixturevalue(
        f"{request.param}_oracle"
    )


@pytest.mark.parametrize(
    "pair", ["llava", pytest.param("smolvlm", marks=pytest.mark.slow)], indirect=True
)
def test_alone_then_mixed_on_a_warm_cache(pair):
    replica, oracle = pair
    cases = mixed_cases(10)
    replica.generator.clear_caches()
    for case in (cases[0], cases[-3]):
        check(replica.generator, oracle, [case])
    check(replica.generator, oracle, cases)


def test_greedy_tokens_equal_generate(pair):
    replica, oracle = pair
    asked = chat(COFFEE, "What is in the cup?")
    expected = oracle.generate(asked, 12)
    (done,) = complete(replica.generator, fixed(len(expected), asked))
    assert ids_of(done) == expected


def test_guessed_tokens_save_steps_and_change_no_answer(smolvlm, smolvlm_oracle):
    text = (
        "A small brown dog sleeps beside a red bicycle, next to a tall green door in the old town."
    )
    asked = chat(COFFEE, f'Repeat this sentence twice, with a cat in place of the dog: "{text}"')
    expected, before = smolvlm_oracle.generate(asked, 40), Counter(smolvlm.counters())
    (done,) = complete(smolvlm.generator, Request((asked,), Sampling(max_new_tokens=40)))
    counted = Counter(smolvlm.counters()) - before
    assert ids_of(done) == expected
    assert counted["drafted_tokens"] > counted["accepted_drafts"] >= 5
    assert counted["steps"] == len(expected) - counted["accepted_drafts"]
    assert slots_in_use(smolvlm.generator) == 0


@pytest.mark.parametrize(("seed", "step_tokens"), [(0, 37), (1, 300), (2, 5000)])
def test_any_order_and_chunk_size(llava_folder, llava_oracle, seed, step_tokens):
    cases = mixed_cases(12)
    random.Random(seed).shuffle(cases)
    check(small_engine(llava_folder, 20_000, step_tokens), llava_oracle, cases)


def test_llava_under_eviction_and_preemption(llava_folder, llava_oracle):
    engine = small_engine(llava_folder, 1700, step_tokens=200)
    check(engine, llava_oracle, mixed_cases(130))
    assert engine.counters.preemptions > 0
    assert engine.core.scheduler.tree.evicted_tokens > 0


@pytest.mark.slow
def test_smolvlm_under_eviction_and_preemption(smolvlm_oracle):
    engine = small_engine(SMOLVLM, 480, step_tokens=50)
    cases = mixed_cases(75)
    check(engine, smolvlm_oracle, [cases[-3], cases[0], cases[2], cases[3], cases[6]])
    assert engine.counters.preemptions > 0
    assert engine.core.scheduler.tree.evicted_tokens > 0


@pytest.mark.parametrize("setting", [{"beta": 3.0}, {"alpha": 0.6}])
def test_the_rvd_mode_is_the_naive_three_passes(pair, setting):
    replica, oracle = pair
    contexts = three_contexts(CAT, "What animal is in the image?")
    ids = []
    settings = MethodSettings(mode="rvd", max_new_tokens=6, **setting)
    answer = asyncio.run(
        replica.answer(contexts[0], settings, on_token=lambda _, t: ids.append(t.id))
    )
    blended, alphas = oracle.rvd(*contexts, ids, **setting)
    assert ids == blended.argmax(1).tolist()
    assert answer.trace["alpha"] == pytest.approx(alphas, abs=2e-4)
    assert "".join(answer.trace["tokens"]).strip() == answer.text


@pytest.mark.parametrize("question", ["What animal is in the image?", "Is there a dog?"])
def test_the_anchor_mode_is_the_naive_three_passes(pair, question):
    replica, oracle = pair
    full, ids = chat(CAT, *HISTORY, question), []
    settings = MethodSettings(mode="anchor", max_new_tokens=6)
    answer = asyncio.run(replica.answer(full, settings, on_token=lambda _, t: ids.append(t.id)))
    others = (chat(image, HISTORY[0], "OK.", question) for image in (CAT, None))
    picks, alphas = oracle.anchor(full, *others, ids)
    assert ids == picks
    assert answer.trace["alpha"] == pytest.approx(alphas, abs=2e-4)


def test_continuations_get_transformers_log_probabilities(pair):
    replica, oracle = pair
    engine, asked = replica.generator, chat(CAT, "Is there a dog?")
    texts = "Yes", "No", "No, there is a cat.", "No, there is none.", "Yes"
    (done,) = complete(engine, replace(fixed(1, asked), continuations=texts))
    for text, score in zip(texts, done.scores, strict=True):
        ids = oracle.answer_ids(text)
        expected = oracle.logits(asked, ids).log_softmax(1)[range(len(ids)), ids].sum()
        assert score == pytest.approx(expected.item(), abs=2e-3)
    assert (done.text, done.new_tokens) == ("", 0)
    for text, cause in (("", "empty"), ("dog " * 9000, "too long")):
        with pytest.raises(VolcanoError, match=cause):
            complete(engine, replace(fixed(1, asked), continuations=(text,)))


def test_tiles_get_transformers_ids_and_pixels(smolvlm_oracle):
    engine = Replica(SMOLVLM, tiles=True, dtype="float32", device="cpu").generator
    asked = chat(photo(0, (900, 400)), "What is it?")
    prompt = asyncio.run(engine.prompt(asked))
    ids, pixels = smolvlm_oracle.inputs(asked, tiles=True)
    assert [key if key >= 0 else 49190 for key in prompt.keys] == ids
    assert len({tile.key for _, tile in prompt.tiles}) == 9
    assert torch.equal(
        torch.stack([torch.from_numpy(t.pixels) for _, t in prompt.tiles]), pixels[0]
    )


@slow_if_emulated
def test_bfloat16_is_as_near_to_float32_as_transformers_bfloat16(smolvlm_oracle):
    chats = [chat(image, *HISTORY, "What else is there?") for image in (CAT, COFFEE)]
    requests = [fixed(40, each, blend=Recorder()) for each in chats]
    completions = complete(small_engine(SMOLVLM, 1000, dtype="bfloat16"), *requests)

    def logits(oracle):
        return torch.cat(list(map(oracle.logits, chats, map(ids_of, completions), strict=True)))

    def error(narrow):
        return (narrow.float().softmax(-1) - exact).abs().sum(-1).median()

    exact = logits(smolvlm_oracle).softmax(-1)
    ours = torch.stack([step for request in requests for step in request.blend.steps])
    assert error(ours) < 1.5 * error(logits(SmolVlmOracle(SMOLVLM, torch.bfloat16)))


def test_int8_stays_near_float32(smolvlm_oracle):
    asked = chat(COFFEE, *HISTORY, "What else is there?")
    request = fixed(30, asked, blend=Recorder())
    (done,) = complete(small_engine(SMOLVLM, 1000, quantize="int8"), request)
    exact = smolvlm_oracle.logits(asked, ids_of(done)).softmax(-1)
    moved = (torch.stack(request.blend.steps).softmax(-1) - exact).abs().sum(-1) / 2
    assert 1e-3 < moved.median() < 0.05
