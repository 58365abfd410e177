"""Training Qwen-VL, against transformers on one record at a time."""

import pytest
import torch

from tests.support import training
from tests.support.data import chat, photo
from tests.support.families import ProcessorOracle
from tests.train.test_packing import mean_loss, opened, packs_of, trainable_of
from volcano_ray import InputError, Replica
from volcano_ray.train.export import check_exportable, export
from volcano_ray.train.recipe import Recipe


def plain_loss(oracle, cases):
    losses = []
    for image, texts in cases:
        for at in range(1, len(texts), 2):
            asked = chat(None if image is None else photo(image), *texts[:at])
            ids = oracle.processor.tokenizer.encode(f"{texts[at]}<|im_end|>")
            logprobs = oracle.forward(asked, ids).logits[0].log_softmax(-1)
            losses += (-logprobs[range(len(ids)), ids]).tolist()
    return sum(losses) / len(losses)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen2.5", marks=pytest.mark.slow)])
def test_a_packed_step_and_its_export(name, lora, family_folder, tmp_path):
    folder, cases = family_folder(name), training.conversations(4, 1)
    family, trainable, tower = trainable_of(folder, lora=lora, lora_rank=4)
    packs = packs_of(family, training.write_records(tmp_path, cases), 4096)
    assert [len(pack.tiles) for pack in packs] == [3]
    before = mean_loss(trainable, tower, packs)
    assert before.item() == pytest.approx(plain_loss(ProcessorOracle(folder), cases), abs=1e-4)

    trained = {name: each for name, each in trainable.named_parameters() if each.requires_grad}
    before.backward()
    torch.optim.Adam(trained.values(), 1e-3).step()
    after, recipe = mean_loss(trainable, tower, packs).item(), Recipe(lora=lora, lora_rank=4)
    export(family, opened(folder)[1](), trained, recipe, str(tmp_path), trained_for_volcano=True)

    assert after < before.item() - 0.01
    assert plain_loss(exported := ProcessorOracle(tmp_path), cases) == pytest.approx(
        after, abs=1e-4
    )
    ours = Replica(tmp_path, dtype="float32", device="cpu")
    text = ours.ask(photo(0).data, "Why?", mode="direct", max_new_tokens=5).text
    assert text == exported.processor.decode(exported.generate(chat(photo(0), "Why?"), 5)).strip()


def test_a_family_with_no_export_is_refused_before_it_trains(family_folder):
    with pytest.raises(InputError, match="llava_next cannot be trained"):
        check_exportable(opened(family_folder("next"))[0])
