"""`--backend transformers`, against one uncached pass of transformers and against the engine."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from tests.support.data import SMOLVLM, chat, photo
from tests.support.engines import Recorder, assert_matches, complete, fixed, ids_of, to_rounding
from tests.support.families import ProcessorOracle
from volcano_ray import InputError, Replica
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.methods import BUILT_IN
from volcano_ray.methods.rvd import AdaptiveBlend
from volcano_ray.report.attention import attention_of

WIDE, TALL = photo(0, (300, 150)), photo(1, (130, 250))
HISTORY = [{"role": "user", "content": "Describe it."}, {"role": "assistant", "content": "A dog."}]
slow = pytest.mark.slow


def load(model, **settings):
    return Replica(model, dtype="float32", device="cpu", **settings)


@pytest.fixture(
    scope="module",
    params=["gemma3", *(pytest.param(n, marks=slow) for n in ("qwen3.5", "qwen3", "next"))],
)
def folder(request, family_folder):
    return family_folder(request.param)


@pytest.fixture(scope="module")
def replica(folder):
    return load(folder, backend="transformers")


@pytest.fixture(scope="module")
def oracle(folder):
    return ProcessorOracle(folder)


def test_a_batch_of_mixed_prompts_gets_each_one_s_own_logits(replica, oracle):
    chats = [chat(WIDE, "Why?"), chat(None, "Hi"), chat((TALL, WIDE), "Describe.", "No.", "And?")]
    plain = [fixed(6, asked, blend=Recorder()) for asked in chats]
    contexts = chat(WIDE, "Hi", "A dog sleeps.", "Why?"), chats[0], chat(None, "Why?")
    blended = fixed(6, *contexts, blend=Recorder(AdaptiveBlend(2.0)))
    replica.generator.clear_caches()
    before = replica.counters()

    *done, last = complete(replica.generator, *plain, blended)

    for request, each in zip(plain, done, strict=True):
        assert_matches(request.blend, each, oracle.logits(*request.contexts, ids_of(each)))
    assert_matches(blended.blend, last, oracle.rvd(*contexts, ids_of(last))[0])
    counted = {name: count - before[name] for name, count in replica.counters().items()}
    assert counted["steps"] <= 12  # of 24, one at a time
    assert counted["vision_passes"] == 2


def test_greedy_text_and_scores_are_transformers(replica, oracle):
    asked, text = chat(WIDE, "What is there?"), "Yes there is"
    scoring = Request((asked,), Sampling(max_new_tokens=1), continuations=(text,))
    generating = Request((asked,), Sampling(max_new_tokens=10))
    done, scored = complete(replica.generator, generating, scoring)
    assert ids_of(done) == oracle.generate(asked, 10)
    ids = replica.generator.family.answer_ids(text)
    assert oracle.processor.tokenizer.decode(ids).strip() == text
    expected = oracle.logits(asked, ids).log_softmax(-1)[range(len(ids)), ids].sum().item()
    assert scored.scores == pytest.approx([expected], abs=3e-3)


def test_users_text_is_never_a_control_token(replica, oracle):
    added = oracle.processor.tokenizer.added_tokens_decoder
    controls = {id: token.content for id, token in added.items() if token.special}

    def controls_in(text):
        prompt = asyncio.run(replica.generator.prompt(chat(WIDE, text, text, text)))
        return [key for key in prompt.keys if key in controls]

    assert controls_in(" ".join(controls.values())) == controls_in("Hello")


def test_every_mode_answers(replica):
    for mode in BUILT_IN:
        answer = replica.ask(WIDE.data, "Why?", history=HISTORY, mode=mode, max_new_tokens=3)
        assert answer.trace["usage"]["new_tokens"] >= 3


def test_a_cancelled_request_leaves_its_batch(replica):
    async def cancel_one():
        heard = asyncio.Event()
        request = replace(fixed(10**4, chat(None, "On?")), on_token=lambda _: heard.set())
        endless = asyncio.create_task(replica.generator.generate(request))
        await asyncio.wait_for(heard.wait(), 120)
        endless.cancel()
        return await replica.generator.generate(fixed(2, chat(None, "Next?")))

    before = replica.counters()["generated_tokens"]
    assert asyncio.run(cancel_one()).new_tokens == 2
    assert replica.counters()["generated_tokens"] - before < 1000


def test_an_unknown_family_chooses_it_and_says_so_once(family_folder, caplog):
    replica = load(family_folder("gemma3"))
    assert replica.settings.backend == "transformers"
    assert caplog.messages == ["Using transformers: the engine lacks the architecture 'gemma3'."]
    with pytest.raises(InputError, match="explain needs the engine"):
        asyncio.run(attention_of(replica.generator, chat(WIDE, "Why?"), "So."))
    with pytest.raises(InputError, match="'gemma3' is not supported by the engine"):
        load(family_folder("gemma3"), backend="engine")
    with pytest.raises(InputError, match="--quantize has no use with --backend transformers"):
        load(family_folder("gemma3"), quantize="int8")


def test_a_peft_adapter_is_used(family_folder, tmp_path):
    oracle = ProcessorOracle(family_folder("gemma3"))
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(oracle.model, lora).save_pretrained(tmp_path)
    request = fixed(3, asked := chat(None, "Why?"), blend=Recorder())
    (done,) = complete(load(tmp_path).generator, request)
    assert_matches(request.blend, done, oracle.logits(asked, ids_of(done)))


def test_a_repository_s_code_runs_only_when_asked_for(family_folder, tmp_path):
    folder, ran = shutil.copytree(family_folder("gemma3"), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(ran)!r}).touch()\n"
        "class Config(transformers.Gemma3Config):\n    model_type = 'own'\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        load(folder)
    assert not ran.exists()
    with pytest.raises(InputError, match="Unrecognized configuration"):  # it has no model class
        load(folder, trust_remote_code=True)
    assert ran.exists()


@slow
def test_smolvlm2_s_real_weights_answer_as_in_the_engine():
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    engine, other = load(model), load(model, backend="transformers")
    for mode in ("anchor", "verify"):
        ours, theirs = (
            each.ask(WIDE.data, "What is it?", history=HISTORY, mode=mode, max_new_tokens=8)
            for each in (engine, other)
        )
        assert (theirs.text, theirs.trace) == (ours.text, to_rounding(ours.trace))


def test_a_processor_with_a_call_of_its_own_gives_the_engine_s_prompt(smolvlm):
    other, asked = load(SMOLVLM, backend="transformers").generator, chat(WIDE, "What is it?")
    ours, theirs = (asyncio.run(each.prompt(asked)).keys for each in (smolvlm.generator, other))
    assert [a for a, b in zip(ours, theirs, strict=True) if a != b and a >= 0] == []


@slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3"])
def test_a_quantised_checkpoint_goes_to_transformers_by_itself(
    family_folder, tmp_path, caplog, name
):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    shutil.copytree(family_folder(name), tmp_path, dirs_exist_ok=True)
    AutoModelForImageTextToText.from_pretrained(
        family_folder(name), quantization_config=four_bits, device_map="cpu"
    ).save_pretrained(tmp_path)
    replica, asked = load(tmp_path), chat(WIDE, "Why?")
    assert "the engine lacks a quantised checkpoint" in caplog.text
    request = fixed(4, asked, blend=Recorder())
    done, _ = complete(replica.generator, request, fixed(4, chat(TALL, "Describe it, please.")))
    expected = ProcessorOracle(tmp_path).logits(asked, ids_of(done))
    assert_matches(request.blend, done, expected)
    assert not expected.allclose(ProcessorOracle(family_folder(name)).logits(asked, ids_of(done)))
    for mode in BUILT_IN:
        assert replica.ask(WIDE.data, "Why?", history=HISTORY, mode=mode, max_new_tokens=3).trace
