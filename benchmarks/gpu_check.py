"""Checks the CUDA path against transformers, then times the 7B shape on random weights.

It needs no Ray, weights or network, and sizes its work to end within eight minutes.

    python benchmarks/gpu_check.py --out figures.json
    python benchmarks/gpu_check.py --device cpu --shape tiny --photos 2
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for a checkout that is not installed

import measure
import questions
import synthetic
import torch
from measure import Figures
from training_check import TrainingCheck
from transformers_peer import TransformersPeer
from workloads import Workload

from volcano_ray.core.chat import Blend, Completion, Conversation, Request, Sampling, Token, Turn
from volcano_ray.core.images import load_image
from volcano_ray.core.settings import ModelSettings
from volcano_ray.engine import cuda_faults, hardware
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.loading import build_engine
from volcano_ray.methods import BUILT_IN
from volcano_ray.methods.anchor import Anchored
from volcano_ray.methods.rvd import AdaptiveBlend
from volcano_ray.models.families import family_of
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.loading.weights import Weights

_TIME_LIMIT = 450
_RESERVED_FOR_PEERS = 120
# Photos at full size, and the share of the remaining time that each workload may take.
_SIZES = {
    "single": (1, 0.1),
    "pope-loop": (500, 0.5),
    "open-loop": (500, 0.3),
    "snowball": (5000, 1.0),
}
_PROBE_PHOTOS = 24
_INT8_ERROR = 0.1


def random_model(shape: str, settings: ModelSettings) -> Any:
    """The same weights every time."""
    dtype = getattr(torch, settings.dtype)
    return synthetic.random_weights(synthetic.config(shape), settings.device, dtype)


def engine_for(shape: str, settings: ModelSettings, scratch: Path) -> Engine:
    folder, config = Path(tempfile.mkdtemp(dir=scratch)), synthetic.config(shape)
    config.save_pretrained(folder)
    synthetic.write_processor(folder, config)
    settings = replace(settings, model=str(folder))

    def read_weights() -> Weights:
        """Each tensor is freed once it is taken, so the pool is as large as with a checkpoint."""
        tensors = random_model(shape, settings).state_dict()
        gc.collect()
        return Weights("the random model", {name: partial(tensors.pop, name) for name in tensors})

    engine = build_engine(family_of(open_checkpoint(settings), settings), read_weights, settings)
    runner = engine.core.runner
    if hardware.can_use_triton(runner.pool.device, engine.family.shape) and not runner.replay:
        raise AssertionError("the kernels or the graphs failed the engine's own check")
    return engine


def check_logits(shape: str, settings: ModelSettings, scratch: Path) -> Figures:
    """A mixed batch against float32 transformers. In 16 bits, its own error is the bar."""
    model = random_model(shape, settings)
    engine = engine_for(shape, replace(settings, kv_memory="1GB"), scratch)
    images = [load_image(path) for path in questions.generate_photos(scratch, 3, seed=2)]
    texts = [*questions.OPEN_QUESTIONS, questions.DESCRIPTION]
    chats = [Conversation((Turn("user", text, (image,)),)) for image in images for text in texts]
    chats.append(Conversation((Turn("user", texts[0]),)))
    asked: list[tuple[Conversation, ...]] = [(chat,) for chat in chats]
    asked.append((chats[4], chats[0], chats[-1]))
    blends: list[Blend] = [*[lambda logits, _: (logits[0], None)] * len(chats), AdaptiveBlend(2)]
    recorded: list[list[torch.Tensor]] = [[] for _ in asked]

    def record(index: int, logits: torch.Tensor, steps: torch.Tensor) -> tuple[Any, Any]:
        blended, notes = blends[index](logits, steps)
        recorded[index].append(blended[0].clone())
        return blended, notes

    def request(index: int) -> Request:
        # Lengths differ, so that the batch shrinks through several graph sizes.
        sampling = Sampling(max_new_tokens=6 + 3 * index, ignore_eos=True, logprobs=1)
        sampling = replace(sampling, temperature=index % 2, top_p=0.9)
        return Request(asked[index], sampling, partial(record, index))

    async def generate() -> list[Completion]:
        return await asyncio.gather(*(engine.generate(request(n)) for n in range(len(asked))))

    tokens = [done.tokens for done in asyncio.run(generate())]

    def by_transformers() -> torch.Tensor:
        peer, steps = TransformersPeer(model, engine.family, 1), []
        for contexts, blend, picked in zip(asked, blends, tokens, strict=True):
            steps.append(_blended(peer, contexts, blend, [token.id for token in picked])[0])
        return torch.cat(steps)

    theirs, ours = by_transformers(), torch.stack([step for steps in recorded for step in steps])
    model.float()
    exact = by_transformers()
    error, their_error = (float((each - exact).norm() / exact.norm()) for each in (ours, theirs))
    picks_hold = all(
        _is_a_right_pick(token, logits, sampled=bool(index % 2))
        for index, picked in enumerate(tokens)
        for token, logits in zip(picked, recorded[index], strict=True)
    )
    is_freed = engine.core.load()["kv_tokens_in_use"] == 0
    allowed = max(_INT8_ERROR if settings.quantize else 1e-4, 2 * their_error)
    passed = error <= allowed and picks_hold and is_freed
    return {
        "passed": passed,
        "error": error,
        "transformers_error": their_error,
        "picks": picks_hold,
    }


def _is_a_right_pick(token: Token, logits: torch.Tensor, sampled: bool) -> bool:
    logprobs = logits.log_softmax(0)
    likelier = float(logprobs[logprobs > logprobs[token.id]].exp().sum())
    is_reported = abs(float(logprobs[token.id]) - (token.logprob or 0)) < 1e-3
    return is_reported and likelier <= (0.901 if sampled else 0)


def check_methods(shape: str, settings: ModelSettings, scratch: Path) -> Figures:
    """The modes and scored continuations, all at once. In float32, since blends have thresholds."""
    settings = replace(settings, dtype="float32", kv_memory="1GB")
    engine = engine_for(shape, settings, scratch)
    audited = _Audited(engine, TransformersPeer(random_model(shape, settings), engine.family, 1))
    asked = questions.for_photos("snowball", questions.generate_photos(scratch, 2, seed=4))
    chats = [each.conversation(load_image(each.image)) for each in asked]
    sampling, texts = Sampling(max_new_tokens=12), ("Yes", "No", "No dog", "No cat A")

    async def everything() -> None:
        await asyncio.gather(
            *(
                m.function(audited, chat, sampling)
                for m in BUILT_IN.values()
                if not m.revises
                for chat in chats
            ),
            *(
                model.generate(Request((chat,), Sampling(max_new_tokens=1), continuations=texts))
                for chat in chats
                for model in (audited, Anchored(audited, chat))
            ),
        )

    asyncio.run(everything())
    error = torch.tensor(audited.errors).abs().max().item()
    return {"passed": error < 1e-3, "error": error, "values": len(audited.errors)}


@dataclass
class _Audited:
    """A Generator that notes how far each score, greedy pick and weight is from the peer's."""

    engine: Engine
    peer: TransformersPeer
    errors: list[float] = field(default_factory=list)

    async def generate(self, request: Request) -> Completion:
        done = await self.engine.generate(replace(request, with_tokens=True))
        for text, score in zip(request.continuations, done.scores, strict=True):
            ids = self.engine.family.answer_ids(text)
            logits, _ = _blended(self.peer, request.contexts, request.blend, ids)
            self.errors.append(score - float(logits.log_softmax(1)[range(len(ids)), ids].sum()))
        if ids := [token.id for token in done.tokens]:
            logits, notes = _blended(self.peer, request.contexts, request.blend, ids)
            self.errors += (logits.amax(1) - logits[range(len(ids)), ids]).tolist()
            if notes is not None:
                self.errors += (notes - notes.new_tensor([t.note for t in done.tokens])).tolist()
        return done


def _blended(
    peer: TransformersPeer, contexts: Sequence[Conversation], blend: Blend | None, ids: list[int]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    logits = torch.stack([peer.logits(chat, ids) for chat in contexts])
    steps = torch.arange(len(ids), device=logits.device)
    blended = blend(logits, steps) if blend else logits[0]
    return blended if isinstance(blended, tuple) else (blended, None)


def time_workloads(
    arguments: argparse.Namespace,
    settings: ModelSettings,
    scratch: Path,
    left: Callable[[], float],
    results: Figures,
) -> None:
    device, dtype = torch.device(settings.device), getattr(torch, settings.dtype)
    engine = engine_for(arguments.shape, settings, scratch)
    photos = questions.generate_photos(scratch, min(arguments.photos, _PROBE_PHOTOS), seed=1)
    small, timings = {}, {}
    gc.freeze()  # as the product does, once it has loaded
    for name in arguments.workloads:
        full, share = _SIZES[name]
        share = 1.0 if name == arguments.workloads[-1] else share
        small[name] = Workload(name, questions.for_photos(name, photos[:full]))
        measure.time_engine(engine, small[name])
        probe, timings[name] = measure.time_engine(engine, small[name])
        affordable = (left() - _RESERVED_FOR_PEERS) * share * probe["photos"] / probe["seconds"]
        count = max(
            1, min(full, arguments.photos, int(affordable / (2.5 if name == "snowball" else 1)))
        )
        workload = Workload(
            name, questions.for_photos(name, questions.generate_photos(scratch, count))
        )
        ours, _ = measure.time_engine(engine, workload)
        if name == "snowball":
            ours |= measure.time_snowball_direct(engine, workload, ours)
        ours |= measure.arithmetic_limit(engine.family, ours["counters"], device, dtype)
        results[name] = ours | {"full_size": count == full, "peers": {}}
        print(name, json.dumps(results[name]), file=sys.stderr)

    family = engine.family
    del engine
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
    model = random_model(arguments.shape, settings)
    for name, workload in small.items():
        for peer, count, size in (("one-at-a-time", 2, 1), ("batched", 54, 54)):
            if left() > _RESERVED_FOR_PEERS / 4 and (size == 1 or name != "single"):
                part = (workload.distinct() if size == 1 else workload).first(count)
                warm_up = Workload("pope-loop", questions.for_photos("pope-loop", photos)).first(1)
                theirs = measure.time_transformers(model, family, part, warm_up, size)
                results[name]["peers"][peer] = measure.compare(
                    results[name], timings[name], *theirs
                )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="7b")
    parser.add_argument("--photos", type=int, default=5000, help="at most this many in a workload")
    parser.add_argument(
        "--workloads", nargs="+", choices=_SIZES, default=list(_SIZES), help="fewer get more time"
    )
    parser.add_argument("--out", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and (fault := cuda_faults.device_fault()):
        parser.error(f"{fault}. With no GPU, try --device cpu --shape tiny --photos 2")
    deadline = time.monotonic() + _TIME_LIMIT
    torch.backends.cudnn.allow_tf32 = False  # the tower's convolution, in the float32 check
    device = hardware.choose_device(arguments.device)
    settings = ModelSettings(device=arguments.device, dtype=hardware.choose_dtype("auto", device))
    results: Figures = {"hardware": measure.hardware(device), "dtype": settings.dtype, "checks": {}}
    try:
        with tempfile.TemporaryDirectory() as folder:
            shapes = ("tiny", "small") if device.type == "cuda" else ("tiny",)
            for shape in shapes:
                for dtype in ("float32", "bfloat16", "float16"):
                    check = check_logits(shape, replace(settings, dtype=dtype), Path(folder))
                    results["checks"][f"{shape} {dtype}"] = check
            exact = replace(settings, dtype="float32")
            for each in (exact, settings) if device.type == "cuda" else (exact,):
                check = check_logits("qwen3-small", each, Path(folder))
                results["checks"][f"Qwen3-VL {each.dtype}"] = check
            in_int8 = replace(settings, quantize="int8")
            results["checks"]["int8"] = check_logits(shapes[-1], in_int8, Path(folder))
            if device.type == "cuda":
                with patch.object(hardware, "can_use_triton", return_value=False):
                    check = check_logits("small", settings, Path(folder))
                results["checks"]["small, with no Triton"] = check
            results["checks"]["modes and scores"] = check_methods(
                shapes[-1], settings, Path(folder)
            )
            wide = replace(settings, dtype="float32") if settings.dtype == "float16" else settings
            family = engine_for("tiny", replace(wide, kv_memory="10MB"), Path(folder)).family
            training = TrainingCheck(random_model("tiny", wide), family, Path(folder))
            results["checks"]["a training step"] = training.plain_step()
            if find_spec("deepspeed"):
                with redirect_stdout(sys.stderr):  # DeepSpeed logs there
                    results["checks"]["a ZeRO-3 step"] = training.zero_step()
            if not all(check["passed"] for check in results["checks"].values()):
                return 1
            time_workloads(
                arguments, settings, Path(folder), lambda: deadline - time.monotonic(), results
            )
    finally:  # what was measured before a fault is still worth having
        print(json.dumps(results, indent=2))
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
