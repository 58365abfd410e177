"""The flags that every answering command shares."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from volcano_ray import settings
from volcano_ray.settings import MethodSettings, ModelSettings
from volcano_ray.stage_prompts import StagePrompts

Images = Annotated[str | None, typer.Option(help="Folder that image paths are relative to.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Take only the first N questions.")]
Out = Annotated[
    str | None,
    typer.Option(help="Run folder; the same one resumes. Default: under ~/volcano-ray/runs."),
]
Replicas = Annotated[
    int | None, typer.Option(min=1, help="Copies of the model. Default: scale with the cluster.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]

_MODEL_FLAGS: dict[str, tuple[Any, str]] = {
    "model": (
        str,
        f"Hub name or folder. Default: {settings.GPU_MODEL} with a GPU, else SmolVLM-256M.",
    ),
    "revision": (str, "Branch, tag or commit on the hub."),
    "model_base": (str, "Base of a LoRA or projector-only checkpoint."),
    "vision_tower": (str, "CLIP model, where the checkpoint names a stale path."),
    "dtype": (settings.Dtype, "Default: the fastest that the hardware has."),
    "device": (settings.Device, "Default: a GPU if there is one."),
    "tiles": (bool, "SmolVLM: up to 17 tiles an image in place of one."),
    "template": (settings.Template, "LLaVA's prompt. Default: vicuna_v1."),
    "aspect": (settings.Aspect, "LLaVA: make the image square by this. Default: as in training."),
    "kv_memory": (str, "Size of each replica's KV pool, such as 4GB."),
    "threads": (int, "CPU threads for each replica."),
    "endpoint": (str, "OpenAI-compatible URL to use in place of the engine."),
    "concurrency": (int, "Requests to --endpoint at once. Default: 16."),
}
_METHOD_FLAGS: dict[str, tuple[Any, str]] = {
    "mode": (settings.Mode, "Default: volcano for eval; otherwise chosen for the checkpoint."),
    "max_new_tokens": (int, "For each stage. Default: 1024, or 128 on POPE."),
    "temperature": (float, "Default: 0, which is greedy."),
    "top_p": (float, "Default: 1."),
    "seed": (int, "For sampling, decide's order and VCD's noise. Default: 0."),
    "system": (str, "System prompt. Default: the model's own."),
    "beta": (float, "RVD: how strongly alpha follows the divergence. Default: 2."),
    "alpha": (float, "RVD: a fixed weight from 0 to 1, in place of --beta."),
    "max_rounds": (int, "Volcano: 0 gives the initial answer. Default: 3."),
    "decide": (settings.DecideRule, "Volcano: when a revision wins. Default: random-order."),
    "prompts": (Path, "Volcano: JSON file of other stage prompts."),
    "noise_step": (int, "VCD: diffusion step, below 1000. Default: 500."),
    "contrast": (float, "VCD: weight of the contrast. Default: 1."),
}


@dataclass(frozen=True)
class Chosen:
    """Only the flags that the user gave, so that each command can have its own defaults."""

    given: dict[str, Any]

    def model(self) -> ModelSettings:
        return ModelSettings(**self._among(ModelSettings))

    def method(self, **defaults: Any) -> MethodSettings:
        given = self._among(MethodSettings)
        if "prompts" in given:
            given["prompts"] = StagePrompts.read(given["prompts"])
        return MethodSettings(**defaults | given)

    def _among(self, kind: type) -> dict[str, Any]:
        return {f.name: self.given[f.name] for f in fields(kind) if f.name in self.given}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `chosen` parameter with the model and method flags."""
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(settings.flag(name), help=text, rich_help_panel=panel)
            ],
        )
        for panel, flags in (("Model", _MODEL_FLAGS), ("Method", _METHOD_FLAGS))
        for name, (kind, text) in flags.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        given = {each.name: arguments.pop(each.name) for each in added}
        command(chosen=Chosen({k: v for k, v in given.items() if v is not None}), **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "chosen"]
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return wrapper
