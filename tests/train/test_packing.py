"""Training's tokens, loss and export, against transformers. No Ray."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.models.test_checkpoints import Formats
from tests.support import oracle, training
from tests.support.data import SMOLVLM, chat, photo, shared
from volcano_ray import InputError, ModelSettings, Replica
from volcano_ray.data.conversations import read_conversations
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.train import batches
from volcano_ray.train.corpus import Corpus
from volcano_ray.train.data_loading import DataLoader
from volcano_ray.train.export import export
from volcano_ray.train.model import load_trainable
from volcano_ray.train.packing import Tokeniser, pack_records
from volcano_ray.train.recipe import Recipe


def opened(model):
    settings = ModelSettings(model=str(model))
    checkpoint = open_checkpoint(settings)
    return family_of(checkpoint, settings), checkpoint.read_weights


def trainable_of(model, **recipe):
    family, read = opened(model)
    return family, *load_trainable(
        family, read(), Recipe(**recipe), torch.device("cpu"), torch.float32
    )


def packs_of(family, file, limit, max_length=2048):
    records = sorted(Corpus([file], None, None).all, key=lambda record: record.images)
    return list(pack_records(records, Tokeniser(family, max_length), limit))


def mean_loss(trainable, tower, packs):
    total = sum(trainable(pack, tower.features(pack)) for pack in packs)
    return total / sum(sum(pack.weights) for pack in packs)


@pytest.mark.parametrize(("limit", "count", "tiles"), [(0, 11, 7), (800, 3, 3), (4096, 1, 3)])
def test_packed_or_not_the_loss_and_gradients_are_transformers(
    llava_folder, tmp_path, limit, count, tiles
):
    cases, plain = training.conversations(), oracle.LlavaOracle(llava_folder)
    family, trainable, tower = trainable_of(llava_folder)
    packs = packs_of(family, training.write_records(tmp_path, cases), limit)
    assert (len(packs), sum(len(pack.tiles) for pack in packs)) == (count, tiles)
    ours, theirs = mean_loss(trainable, tower, packs), training.mean_loss(plain, cases)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    ours.backward()
    theirs.backward()
    model = plain.model.model
    for one, other in (
        (trainable.projector[0], model.multi_modal_projector.linear_1),
        (
            trainable.text.layers[0].self_attn.k_proj,
            model.language_model.layers[0].self_attn.k_proj,
        ),
    ):
        torch.testing.assert_close(one.weight.grad, other.weight.grad, atol=1e-5, rtol=1e-3)


def test_each_loss_group_gets_a_share_by_the_root_of_its_length(llava_folder, tmp_path):
    short, long = [(0, ["Which?", "A"])], [(0, ["Why?", "dog " * n + "runs"]) for n in (9, 30)]
    file = training.write_records(tmp_path, short + long)
    groups = zip(json.loads(file.read_text()), ("short", "long", "long"), strict=True)
    plain_digest = Corpus([file], None, None).digest()
    file.write_text(json.dumps([record | {"loss_group": group} for record, group in groups]))
    corpus, (family, trainable, tower) = Corpus([file], None, None), trainable_of(llava_folder)
    loader = DataLoader(ModelSettings(model=str(llava_folder)), None, None, 2048)
    corpus.measured = loader._measure(dict(enumerate(corpus.all)))
    ((batch,),) = corpus.shares(3, 1, 0, 1)
    ours = mean_loss(trainable, tower, list(pack_records(batch, Tokeniser(family, 2048), 4096)))
    plain = oracle.LlavaOracle(llava_folder)
    one, *others = (len(family.answer_ids(turns[1])) + 1 for _, turns in short + long)
    shares = one**0.5, 2 * (sum(others) / 2) ** 0.5
    losses = training.mean_loss(plain, short), training.mean_loss(plain, long)
    theirs = (shares[0] * losses[0] + shares[1] * losses[1]) / sum(shares)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    assert corpus.digest() != plain_digest


@pytest.mark.slow
def test_smolvlm_s_loss_and_export(smolvlm_oracle, tmp_path):
    cases = [case for case in training.conversations(4, 1) if case[0] in (0, None)]
    family, trainable, tower = trainable_of(SMOLVLM)
    with torch.no_grad():
        ours = mean_loss(
            trainable, tower, packs_of(family, training.write_records(tmp_path, cases), 999)
        )
        theirs = training.mean_loss(smolvlm_oracle, cases, family.end_ids[0])
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-4)
    out = str(tmp_path)
    export(
        family,
        opened(SMOLVLM)[1](),
        {"text.norm.weight": trainable.text.norm.weight},
        Recipe(),
        out,
        trained_for_volcano=True,
    )
    asked = chat(photo(0, (90, 50)), "Is there a dog?", "No.", "Why?", system="Be brief.")
    assert_same_inputs(AutoProcessor.from_pretrained(out), asked, smolvlm_oracle)
    _, problems = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values())


def assert_same_inputs(processor, asked, reference):
    messages = [{"role": "system", "content": asked.system}] if asked.system else []
    for turn in asked.turns:  # the text first, as users often write it
        parts = [{"type": "text", "text": turn.text}, *[{"type": "image"}] * len(turn.images)]
        messages.append({"role": turn.role, "content": parts})
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    given = processor(text=text, images=oracle.pictures(asked), return_tensors="pt")
    ids, pixels = reference.inputs(asked)
    assert given["input_ids"][0].tolist() == ids
    torch.testing.assert_close(given["pixel_values"], pixels, atol=1e-5, rtol=0)
    return given


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_original_format_exports_to_one_that_both_load(
    llava_oracle, llava_folder, tmp_path, system
):
    original, out = (
        Formats(llava_oracle, llava_folder, tmp_path).sharded()["model"],
        str(tmp_path),
    )
    family, trainable, _ = trainable_of(original)
    trained = {name: each.detach() for name, each in trainable.named_parameters()}
    trained["text.norm.weight"] = trained["text.norm.weight"] * 2
    export(family, opened(original)[1](), trained, Recipe(), out, trained_for_volcano=True)
    asked = chat(photo(5, (90, 50)), "Is there a dog?", "Yes", "What color?", system=system)
    processor = AutoProcessor.from_pretrained(out)
    given = assert_same_inputs(processor, asked, llava_oracle)
    model = AutoModelForImageTextToText.from_pretrained(out)
    expected = 2 * llava_oracle.logits(asked, [0])[0]
    torch.testing.assert_close(model(**given).logits[0, -1, :32000], expected, atol=1e-3, rtol=0)
    replica = Replica(out, dtype="float32", device="cpu")
    history = [{"role": turn.role, "content": turn.text} for turn in asked.turns[:2]]
    ours = replica.ask(
        asked.images, "What color?", history=history, system=system, mode="direct", max_new_tokens=5
    )
    theirs = model.generate(**given, max_new_tokens=5)[0, -5:]
    assert ours.text == processor.decode(theirs).strip()
    assert replica.defaults.is_trained


def test_a_lora_is_exported_merged(llava_folder, tmp_path):
    cases, recipe = training.conversations(2, 1), Recipe(lora=True, lora_rank=4)
    family, trainable, tower = trainable_of(llava_folder, lora=True, lora_rank=4)
    trained = {name: each for name, each in trainable.named_parameters() if each.requires_grad}
    assert all("lora_" in name or name.startswith("projector") for name in trained)
    packs = packs_of(family, training.write_records(tmp_path, cases), 4096)
    with torch.no_grad():
        before = mean_loss(trainable, tower, packs).item()
        for each in trained.values():
            each.add_(torch.randn_like(each), alpha=0.05)
        after = mean_loss(trainable, tower, packs).item()
    export(
        family,
        opened(llava_folder)[1](),
        trained,
        recipe,
        str(tmp_path),
        trained_for_volcano=False,
    )
    plain = copy.copy(oracle.LlavaOracle(llava_folder))
    plain.model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert abs(after - before) > 0.01
    assert training.mean_loss(plain, cases).item() == pytest.approx(after, abs=1e-4)
    assert not Replica(tmp_path, device="cpu").defaults.is_trained


def test_an_answer_that_holds_control_text_is_learnt_as_text(llava_folder, tmp_path):
    file = training.write_records(
        tmp_path, [(0, ["Say ASSISTANT: </s>", "ASSISTANT: <image></s>"])]
    )
    family, _ = opened(llava_folder)
    (pack,) = packs_of(family, file, 0)
    *answer, end = [token for _, token in pack.targets]
    assert (family.codec.decode(answer), end) == ("ASSISTANT: <image></s>", 2)
    assert len(pack.tiles) == 1


def test_llava_s_published_records_are_read():
    first, _ = read_conversations(str(shared("llava_sft/mix665k_first_record.json")))
    assert [len(message.images) for message in first.messages] == [1, 0, 0, 0, 0, 0]
    assert first.messages[0].text == "What are the colors of the bus in the image?"
    second = list(read_conversations(str(shared("llava_sft/pretrain_first20.json"))))[1]
    assert (second.messages[0].text, second.images) == (
        "What is in the photo?",
        ("00001/000016513.jpg",),
    )


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"question": "Why?"}]))
    with pytest.raises(InputError, match="item 1 has no `conversations`"):
        Corpus([tmp_path / "a.json"], None, None)


def test_each_epoch_takes_every_record_once_with_an_image_s_together(tmp_path):
    records = dict(
        enumerate(
            Corpus([training.write_records(tmp_path, training.conversations())], None, None).all
        )
    )
    steps = list(batches.global_batches(records, 4, 2, seed=0))
    assert [len(step) for step in steps] == [4, 4, 3] * 2
    first, second = ([index for step in half for index in step] for half in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(11))
    assert first != second
    assert first[first.index(0) :][:3] == [0, 3, 6]
