"""Each family, on a tiny model from its real files, against its own processor and transformers."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel

from tests.support.data import chat, shared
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
from tests.support.families import IN_ENGINE, ProcessorOracle, noise
from volcano_ray import InputError, ModelSettings, Replica
from volcano_ray.core.chat import Conversation, Request, Sampling, Turn
from volcano_ray.core.errors import SampleError
from volcano_ray.engine.layers.rotary import Rotary
from volcano_ray.methods import BUILT_IN
from volcano_ray.methods.rvd import AdaptiveBlend
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.report.attention import attention_of

WIDE, TALL, SMALL = noise(300, 150), noise(130, 250), noise(90, 100)
IN_CI = ("qwen3",)  # which differs most from Llama
HISTORY = "Describe it.", "A dog sleeps."
CHATS = {
    "no image": chat(None, "Hi"),
    "one": chat(WIDE, " Is there a café?\n"),
    "several": Conversation((Turn("user", "Which?", (SMALL, TALL)),)),
    "turns": Conversation((*chat(SMALL, *HISTORY, "?").turns[:2], Turn("user", "And?", (WIDE,)))),
}


@pytest.fixture(
    scope="module",
    params=[
        name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in IN_ENGINE
    ],
)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def replica(name, family_folder):
    return Replica(family_folder(name), dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def oracle(name, family_folder):
    return ProcessorOracle(family_folder(name))


def prompt_of(family, asked):
    return family.prompt(asked, {image: family.lay_out(image) for image in asked.images})


def assert_same_inputs(family, oracle, asked):
    prompt, given = prompt_of(family, asked), oracle.inputs(asked)
    image_id = family.config.image_token_id
    assert [key if key >= 0 else image_id for key in prompt.keys] == given["input_ids"][0].tolist()
    if asked.images:
        ours = np.concatenate([tile.pixels.ravel() for _, tile in prompt.tiles])
        theirs = given["pixel_values"]
        if theirs.ndim == 5:  # an image with fewer crops is padded with zeros
            theirs = theirs[theirs.flatten(2).any(2)]
        np.testing.assert_array_equal(ours, theirs.flatten())


def test_prompts_and_pixels_are_the_processor_s(name, replica, oracle):
    family = replica.generator.family
    large = [chat(noise(*size), "?") for size in ((1250, 1200), (1500, 40))]
    for asked in (*CHATS.values(), *large):
        assert_same_inputs(family, oracle, asked)
    with_system = replace(CHATS["one"], system="Be brief.")
    if name == "next":
        with pytest.raises(SampleError, match="Only user and assistant"):
            prompt_of(family, with_system)
    else:
        assert_same_inputs(family, oracle, with_system)
    with pytest.raises(SampleError, match="too thin"):
        family.lay_out(noise(3000, 2))


def test_users_text_is_never_a_control_token(replica, oracle):
    family, controls = replica.generator.family, oracle.processor.tokenizer.get_added_vocab()

    def controls_in(text):
        keys = prompt_of(family, chat(SMALL, text, text, text)).keys
        return [key for key in keys if key in controls.values()], family.codec.decode(
            [key for key in keys if key >= 0]
        )

    found, text = controls_in(typed := " ".join(controls))
    assert found == controls_in("Hello")[0]
    assert text.count(typed) == 3


def three_contexts(image):
    return chat(image, *HISTORY, "Why?"), chat(image, "Why?"), chat(None, "Why?")


def run_and_compare(engine, oracle, chats):
    plain = [fixed(5 + at, asked, blend=Recorder()) for at, asked in enumerate(chats)]
    blended = fixed(6, *three_contexts(SMALL), blend=Recorder(AdaptiveBlend(2.0)))
    *done, last = complete_in_order(engine, *plain, blended)
    for request, each in zip(plain, done, strict=True):
        assert_matches(request.blend, each, oracle.logits(*request.contexts, ids_of(each)))
    assert_matches(blended.blend, last, oracle.rvd(*blended.contexts, ids_of(last))[0])
    assert slots_in_use(engine) == 0


def test_logits_in_one_batch_and_on_a_warm_cache(replica, oracle):
    run_and_compare(replica.generator, oracle, CHATS.values())
    run_and_compare(replica.generator, oracle, [CHATS["one"].asking("What else?"), CHATS["turns"]])
    assert replica.counters()["cached_tokens"] > 0


def test_logits_with_split_images_and_too_little_memory(name, family_folder, replica, oracle):
    def length(*chats):
        return sum(len(prompt_of(replica.generator.family, each).keys) for each in chats)

    chats = [CHATS["one"], CHATS["several"]]
    longest = max(*map(length, chats), length(*three_contexts(SMALL)))
    engine = small_engine(family_folder(name), longest + 30, step_tokens=longest // 7)
    run_and_compare(engine, oracle, chats)
    assert engine.core.scheduler.tree.evicted_tokens > 0


def test_greedy_text_and_scores_are_transformers(name, replica, oracle):
    asked, engine = CHATS["one"], replica.generator
    scoring = Request((asked,), Sampling(max_new_tokens=1), continuations=("Yes",))
    done, scored = complete(engine, Request((asked,), Sampling(max_new_tokens=12)), scoring)
    assert ids_of(done) == oracle.generate(asked, 12)
    (yes,) = oracle.processor.tokenizer.encode("Yes", add_special_tokens=False)
    expected = oracle.logits(asked, [yes]).log_softmax(-1)[0, yes].item()
    assert scored.scores == pytest.approx([expected], abs=1e-3)


def test_every_mode_answers(replica):
    history = [{"role": "user", "content": HISTORY[0]}, {"role": "assistant", "content": "A dog."}]
    for mode in BUILT_IN:
        answer = replica.ask(SMALL.data, "Why?", history=history, mode=mode, max_new_tokens=3)
        assert answer.trace["usage"]["new_tokens"] >= 3


def test_explain_s_attention_is_transformers(replica, oracle):
    engine, asked = replica.generator, chat(WIDE, "What?")
    found = asyncio.run(attention_of(engine, asked, "A dog runs"))
    oracle.model.set_attn_implementation("eager")
    layers = oracle.forward(asked, engine.family.answer_ids("A dog runs"), output_attentions=True)
    oracle.model.set_attn_implementation("sdpa")
    (columns,) = (
        (oracle.inputs(asked)["input_ids"][0] == oracle.model.config.image_token_id).nonzero().T
    )
    weights = torch.cat([each[..., -len(found.tokens) :, columns] for each in layers.attentions])
    expected = weights.topk(3, 0).values.mean(0).topk(3, 0).values.mean(0)
    np.testing.assert_allclose(found.weights, expected, atol=1e-4)
    assert found.on_photo(np.ones_like(found.weights)).all()


def test_a_peft_adapter_is_merged(name, family_folder, tmp_path):
    oracle = ProcessorOracle(family_folder(name))
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj", "down_proj", "qkv"], init_lora_weights=False)
    get_peft_model(oracle.model, lora).save_pretrained(tmp_path)
    request = fixed(3, CHATS["one"], blend=Recorder())
    (done,) = complete(Replica(tmp_path, dtype="float32", device="cpu").generator, request)
    assert_matches(request.blend, done, oracle.logits(CHATS["one"], ids_of(done)))


def test_max_pixels_bounds_an_image_s_tokens(name, family_folder, replica):
    is_qwen, photo = name.startswith("qwen"), noise(1800, 1350)
    assert replica.settings.max_pixels == (1280 * 1280 if is_qwen else None)
    settings = ModelSettings(model=str(family_folder(name)), max_pixels=500 * 500)
    bounded = family_of(open_checkpoint(settings), settings)
    usual, fewer = (
        sum(tile.length for _, tile in prompt_of(each, chat(photo, "?")).tiles)
        for each in (replica.generator.family, bounded)
    )
    assert fewer < usual * 0.7
    assert not is_qwen or (fewer <= 500**2 / 28**2 and usual <= 1280**2 / 28**2)
    with pytest.raises(InputError, match="--max-pixels must be at least"):
        family_of(open_checkpoint(settings), replace(settings, max_pixels=100))


@pytest.mark.parametrize("qwen", ["qwen2", "qwen3"])
def test_the_real_rotary_sections(qwen, family_folder):
    settings = ModelSettings(model=str(family_folder(qwen)))
    family = family_of(open_checkpoint(settings), settings)
    family.config = AutoConfig.from_pretrained(shared("model_meta") / IN_ENGINE[qwen])
    text = family.config.text_config
    with torch.device("meta"):
        theirs = type(AutoModel.from_config(text).rotary_emb)
    positions = torch.randint(3000, (50, 3), generator=torch.manual_seed(0))
    expected = torch.stack(theirs(text)(torch.zeros(1), positions.T[:, None]), -1)[0, :, :64]
    got = Rotary(family.decoder_shape(1), torch.device("cpu"))(positions)
    torch.testing.assert_close(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", [{"dtype": "bfloat16"}, {"dtype": "float32", "quantize": "int8"}])
def test_the_inexact_forms_stay_near_float32(name, family_folder, replica, form):
    request = Request(
        (CHATS["one"],), Sampling(max_new_tokens=1), continuations=("Yes", "No", "A dog")
    )
    exact, near = (
        asyncio.run(each.generator.generate(request)).scores
        for each in (replica, Replica(family_folder(name), device="cpu", **form))
    )
    assert near == pytest.approx(exact, rel=0.03)
    assert near != exact
