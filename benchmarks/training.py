"""`volcano-ray train` beside transformers' Trainer, on records of `build feedback`.

python benchmarks/training.py BUILT/feedback.json PHOTOS

Both fine-tune all of SmolVLM-256M but its tower, with gradient checkpointing. Start-up is left out.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import command_line

from volcano_ray.core.images import decode, load_image
from volcano_ray.core.sample import Sample
from volcano_ray.core.settings import CPU_MODEL
from volcano_ray.data.conversations import read_conversations

_TRAINER_S_MICRO_BATCH = 8


def ours(data: str, photos: str, batch: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        command_line.summary(
            *("train", "--model", CPU_MODEL, "--out", out, "--data", data, "--images", photos),
            *("--workers", 1, "--batch-size", batch, "--limit", batch * (steps + 1)),
        )
        _, *timed = map(json.loads, Path(out, "losses.jsonl").read_text().splitlines())
    return batch * steps / sum(step["seconds"] for step in timed)


def unshared(data: str, photos: str, count: int, folder: Path) -> tuple[str, str]:
    """The first records, each with its own copy of its photo."""
    records = json.loads(Path(data).read_bytes())[:count]
    for number, record in enumerate(records):
        picture = decode(load_image(f"{photos}/{record['image']}"))
        picture.putpixel((0, 0), (*divmod(number, 256), 0))  # or its content would give it away
        record["image"] = f"{number}.png"
        picture.save(folder / record["image"])
    (folder / "records.json").write_text(json.dumps(records))
    return str(folder / "records.json"), str(folder)


def trainer(data: str, photos: str, batch: int, steps: int) -> float:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

    from volcano_ray.engine import hardware

    dtype = getattr(torch, hardware.choose_dtype("auto", hardware.choose_device("auto")))
    model = AutoModelForImageTextToText.from_pretrained(CPU_MODEL, dtype=dtype)
    model.model.vision_model.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(CPU_MODEL, do_image_splitting=False)
    processor.tokenizer.padding_side = "right"

    def collate(records: list[Sample]) -> Any:
        asked = [[{"type": "image"}, {"type": "text", "text": r.messages[0].text}] for r in records]
        prompts = [
            processor.apply_chat_template(
                [{"role": "user", "content": parts}], add_generation_prompt=True
            )
            for parts in asked
        ]
        answers = [f" {record.messages[1].text}<end_of_utterance>" for record in records]
        inputs = processor(
            text=[prompt + answer for prompt, answer in zip(prompts, answers, strict=True)],
            images=[[decode(load_image(record.images[0]))] for record in records],
            padding=True,
            return_tensors="pt",
        )
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for row, (answer, end) in enumerate(
            zip(answers, inputs["attention_mask"].sum(1), strict=True)
        ):
            span = slice(end - len(processor.tokenizer.tokenize(answer)), end)
            inputs["labels"][row, span] = inputs["input_ids"][row, span]
        return inputs

    records = [record.located(photos) for record in islice(read_conversations(data), batch * steps)]
    with tempfile.TemporaryDirectory() as out:
        options = TrainingArguments(
            out,
            per_device_train_batch_size=_TRAINER_S_MICRO_BATCH,
            gradient_accumulation_steps=batch // _TRAINER_S_MICRO_BATCH,
            num_train_epochs=1,
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
        )
        # On the decoder alone: over the whole model, it would make the frozen tower keep gradients.
        model.model.text_model.gradient_checkpointing_enable({"use_reentrant": False})
        run = Trainer(
            model=model, args=options, train_dataset=records, data_collator=collate
        ).train()
    return len(records) / run.metrics["train_runtime"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("photos")
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trainer-steps", type=int, default=1)
    parser.add_argument("--unshared", action="store_true", help="no two records share an image")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = given.data, str(Path(given.photos).resolve())
        if given.unshared:
            count = given.batch_size * max(given.steps + 1, given.trainer_steps)
            sources = unshared(*sources, count, Path(scratch))
        speeds = {
            "ours": ours(*sources, given.batch_size, given.steps),
            "trainer": trainer(*sources, given.batch_size, given.trainer_steps),
        }
    print(json.dumps({"samples_per_second": speeds, "speedup": speeds["ours"] / speeds["trainer"]}))
