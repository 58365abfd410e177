"""Training records, and plain transformers training on them one at a time."""

import json

import torch
from transformers import get_cosine_schedule_with_warmup

from tests.support.data import chat, photo
from tests.support.oracle import LlavaOracle

WORDS = "red dog runs over the old stone bridge near a quiet town".split()


def conversations(with_images=7, without=4):
    """(image number or None, texts). Lengths differ, and some have two answers."""
    found = []
    for n in range(with_images + without):
        texts = [f"Is there a {WORDS[n % 4]}?", " ".join(WORDS[: 1 + 5 * n % 11])]
        texts += ["Why?", f"It is {WORDS[n % 9]}."] if n % 3 == 0 else []
        found.append((n % 3 if n < with_images else None, texts))
    return found


def write_records(folder, cases, name="records.json"):
    records = []
    for number, (image, texts) in enumerate(cases):
        turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
        records.append({"id": f"r{number}", "conversations": turns})
        if image is not None:
            (folder / f"{image}.png").write_bytes(photo(image).data)
            records[-1]["image"] = f"{image}.png"
            turns[0]["value"] = ("<image>\n{}", "{}\n<image>")[number % 2].format(texts[0])
    (folder / name).write_text(json.dumps(records))
    return folder / name


def labelled(oracle, case, end):
    """Ids from the oracle's own template, and labels on what follows each prompt."""
    image, texts = case
    images = None if image is None else photo(image)
    ids, pixels = oracle.inputs(chat(images, *texts, "?"))
    labels = [-100] * len(ids)
    for turn in range(1, len(texts), 2):
        start = len(oracle.inputs(chat(images, *texts[:turn]))[0])
        stop = ids.index(end, start) + 1
        labels[start:stop] = ids[start:stop]
    return torch.tensor([ids[:stop]]), pixels, torch.tensor([labels[:stop]])


def mean_loss(oracle, cases, end=2):
    total = count = 0
    for ids, pixels, labels in (labelled(oracle, case, end) for case in cases):
        tokens = int((labels >= 0).sum())
        total = total + tokens * oracle.model(ids, pixel_values=pixels, labels=labels).loss
        count += tokens
    return total / count


def train_plainly(folder, batches, rate):
    oracle = LlavaOracle(folder)
    oracle.model.model.vision_tower.requires_grad_(False)
    trained = [each for each in oracle.model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(trained, rate, weight_decay=0)
    schedule, losses = get_cosine_schedule_with_warmup(optimiser, 0, len(batches)), []
    for batch in batches:
        for each in trained:  # as when the projector has a gradient of zero
            each.grad = torch.zeros_like(each)
        (loss := mean_loss(oracle, batch)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return oracle, losses
