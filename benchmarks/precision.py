"""POPE's accuracy in bfloat16, on the engine and on transformers.

python benchmarks/precision.py POPE_FILES PHOTOS
"""

import argparse
import asyncio
import json
from itertools import groupby

import torch
from transformers import AutoModelForImageTextToText
from transformers_peer import TransformersPeer

from volcano_ray import Replica, Sampling
from volcano_ray.core.chat import Generator
from volcano_ray.core.images import load_image
from volcano_ray.eval.scoring.evaluation import paired
from volcano_ray.eval.scoring.task import Answers, Sources
from volcano_ray.eval.tasks.pope import Pope
from volcano_ray.methods.direct import direct

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("photos")
    arguments = parser.parse_args()
    pope = Pope(Sources(data=arguments.data, images=arguments.photos))
    questions, sampling = pope.read(with_images=True), Sampling(max_new_tokens=1)
    samples = sorted(questions.samples, key=lambda sample: sample.columns["image"])

    async def answer(model: Generator) -> Answers:
        said: dict[str | int, str] = {}
        for _, group in groupby(samples, lambda sample: sample.columns["image"]):
            chats = {s.id: s.with_images(questions.locate).conversation(load_image) for s in group}
            distinct = list(dict.fromkeys(chats.values()))
            answers = await asyncio.gather(*(direct(model, chat, sampling) for chat in distinct))
            said |= {id: answers[distinct.index(chat)].text for id, chat in chats.items()}
        return said

    replica = Replica(dtype="bfloat16")
    ours, chosen = asyncio.run(answer(replica.generator)), replica.settings
    model = AutoModelForImageTextToText.from_pretrained(chosen.model, dtype=torch.bfloat16)
    peer = TransformersPeer(model.to(chosen.device), replica.generator.family, 18)  # type: ignore[attr-defined]
    theirs = asyncio.run(answer(peer))
    before, after = (list(pope.units(samples, each, {})) for each in (theirs, ours))
    compared = paired(Pope.metrics, before, after, Pope.shares)
    different = sum(ours[id] != theirs[id] for id in ours)
    accuracy = compared["metrics"]["accuracy"]
    figures = {
        "transformers": accuracy["before"],
        "ours": accuracy["after"],
        "p": accuracy["p_value"],
    }
    print(json.dumps(figures | {"questions": len(ours), "different": different}))
