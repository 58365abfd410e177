"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from volcano_ray.cli.methods import PREFIX, give_signature, keyword, mode_names, option_flags
from volcano_ray.core import settings
from volcano_ray.core.errors import InputError
from volcano_ray.core.method import check_modules_differ
from volcano_ray.core.settings import ModelSettings
from volcano_ray.methods import BUILT_IN, CHECK, OPTIONS, load_mode
from volcano_ray.methods.settings import MethodSettings, parse_options

Command = Callable[..., None]
Images = Annotated[str | None, typer.Option(help="Folder that image paths are relative to.")]
ImageColumn = Annotated[str | None, typer.Option(help="Default: image.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Take only the first N questions.")]
Out = Annotated[
    str | None,
    typer.Option(help="Run folder; the same one resumes. Default: under ~/volcano-ray/runs."),
]
Replicas = Annotated[
    int | None, typer.Option(min=1, help="Copies of the model. Default: scale with the cluster.")
]
PoolName = Annotated[
    str | None, typer.Option(help="Use the replicas of the `serve` of this --name, and load none.")
]
KeepGoing = Annotated[
    bool, typer.Option("--keep-going", help="Do not stop if the first 300 rows all fail.")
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
    "backend": (settings.Backend, "Default: the engine, or transformers for any other family."),
    "trust_remote_code": (bool, "Let transformers run the model repository's own Python."),
    "dtype": (settings.Dtype, "Default: the fastest that the hardware has."),
    "quantize": (settings.Quantization, "Weights in 8 bits: faster, smaller, and not exact."),
    "device": (settings.Device, "Default: a GPU if there is one."),
    "tiles": (bool, "SmolVLM: up to 17 tiles an image in place of one."),
    "max_pixels": (int, f"Most pixels that the model sees. Qwen's default: {settings.MAX_PIXELS}."),
    "template": (settings.Template, "LLaVA's prompt. Default: vicuna_v1."),
    "aspect": (settings.Aspect, "LLaVA: make the image square by this. Default: as in training."),
    "kv_memory": (str, "Size of each replica's KV pool, such as 4GB."),
    "threads": (int, "CPU threads for each replica."),
    "endpoint": (str, "OpenAI-compatible URL, in place of the engine. Key: ENDPOINT_API_KEY."),
    "concurrency": (int, "Requests to --endpoint at once. Default: 16."),
}
_METHOD_FLAGS: dict[str, tuple[Any, str]] = {
    "mode": (
        list[str],
        f"{', '.join(BUILT_IN)}, OUTER+INNER, or your own as file.py:name. "
        "`eval` takes several, as a,b,c. Default: the task's, or else chosen for the checkpoint.",
    ),
    "set": (list[str], "NAME=VALUE: any option of the mode. May be repeated."),
    "max_new_tokens": (int, "For each stage. Default: 1024, or the task's."),
    "temperature": (float, "Default: 0, which is greedy."),
    "top_p": (float, "Default: 1."),
    "top_k": (int, "Sample among this many tokens. Default: all."),
    "repetition_penalty": (float, "As in transformers, on the prompt too. Default: 1."),
    "frequency_penalty": (float, "As in OpenAI's API, from -2 to 2. Default: 0."),
    "presence_penalty": (float, "As in OpenAI's API, from -2 to 2. Default: 0."),
    "json_schema": (Path, "File with a JSON schema that the final answer is held to."),
    "logprobs": (bool, "Put the answer's tokens and their log-probabilities in its trace."),
    "seed": (int, "For sampling, and for a method's own draws. Default: 0."),
    "system": (str, "System prompt. Default: the model's own."),
}


_DATA_FLAGS: dict[str, tuple[Any, str]] = {
    "data": (
        str,
        "The benchmark's file or folder. POPE also takes `sample`, or none for the hub's.",
    ),
    "images": (str, "Folder of the photos. Default: `images` beside the data."),
    "limit": (int, "Take only the first N questions."),
    "labels": (str, "POPE: the official files, for LLaVA's questions, which have no labels."),
    "annotations": (str, "GAVIE: regions. CHAIR: COCO's captions. Snowball: hallucination types."),
    "synonyms": (str, "CHAIR: the official synonyms.txt."),
    "settings": (str, "Snowball: some of clean,hallu,fact,irrelevant. Default: all in the data."),
    "question_prompts": (str, "Snowball: formatting, question or both. Default: all in the data."),
    "wordings": (Literal["held-out", "tuning"], "Memory: which set. Default: held-out."),
    "subtasks": (str, "MME, AMBER: some of them, such as existence,count. Default: all."),
    "id_column": (str, "What the data's table calls the id, if not by the usual name."),
    "image_column": (str, "The same for the image."),
    "question_column": (str, "The same for the question."),
    "answer_column": (str, "The same for the right answer."),
}
_JUDGE_FLAGS: dict[str, tuple[Any, str]] = {
    "judge_model": (str, "The judge's name. Key: JUDGE_API_KEY, or OPENAI_API_KEY at OpenAI."),
    "judge_endpoint": (str, "OpenAI-compatible URL. Default: OpenAI's."),
    "judge_prompt": (Path, "File with the official wording, in place of ours."),
    "judge_concurrency": (int, "Requests at once. Default: 8."),
}
_TEACHER_FLAGS: dict[str, tuple[Any, str]] = {
    "teacher": (str, "`annotations`, the default; a model's name; or, for feedback, `self`."),
    "teacher_endpoint": (str, "Default: OpenAI's. Another host's key is TEACHER_API_KEY."),
    "teacher_concurrency": (int, "Requests at once. Default: 8."),
}
_BASE_MODEL_FLAGS: dict[str, tuple[Any, str]] = {
    "model": (str, "Hub name or folder. Default: LLaVA-1.5 7B with a GPU, else SmolVLM-256M."),
    **{
        name: _MODEL_FLAGS[name]
        for name in "revision model_base vision_tower max_pixels dtype device threads".split()
    },
}
_RECIPE_FLAGS: dict[str, tuple[Any, str]] = {
    "batch_size": (int, "Records in a step, over all workers. Default: 128."),
    "learning_rate": (float, "Default: 2e-5, or 2e-4 with --lora."),
    "epochs": (int, "Default: 1."),
    "warmup_ratio": (float, "Share of the steps before the cosine decay. Default: 0.03."),
    "weight_decay": (float, "Default: 0."),
    "max_length": (int, "Tokens of a record, its image included. Default: 2048."),
    "lora": (bool, "Train low-rank updates and the projector, and export them merged."),
    "lora_rank": (int, "Default: 128."),
    "seed": (int, "For the order of the records, and LoRA's start. Default: 0."),
    "offload": (bool, "Keep the optimiser and the parameters in CPU memory."),
    "gradient_checkpointing": (bool, "On by default. Off is faster, and takes more memory."),
    "pack_tokens": (int, "In a forward pass; 0 is no packing. Default: 4096, or 1024 on a CPU."),
    "save_steps": (int, "Between checkpoints. Default: a fifth of the run, from 10 to 200."),
}
_SERVICE_FLAGS: dict[str, tuple[Any, str]] = {
    "replicas": (int, "A fixed number. Default: scale with the load."),
    "min_replicas": (int, "Default: 1. With 0, an idle service frees its nodes."),
    "max_replicas": (int, "Default: as many as the cluster can hold."),
    "max_requests": (int, "In one replica at once. Default: 256 on a GPU, else 64."),
    "max_queued": (int, "Requests that may wait beyond those, before a 429. Default: 256."),
    "scale_down_after": (float, "Seconds of low load. Default: 300."),
    "allow_image_host": (list[str], "HOST or HOST:PORT to fetch images from. May be repeated."),
}
_PANELS = {
    "Service": _SERVICE_FLAGS,
    "Teacher": _TEACHER_FLAGS,
    "Base model": _BASE_MODEL_FLAGS,
    "Recipe": _RECIPE_FLAGS,
    "Data": _DATA_FLAGS,
    "Judge": _JUDGE_FLAGS,
    "Model": _MODEL_FLAGS,
    "Method": _METHOD_FLAGS,
    "Check": {"set": _METHOD_FLAGS["set"]},
}


@dataclass(frozen=True)
class Chosen:
    """Only the flags that the user gave, so that each command can have its own defaults."""

    given: dict[str, Any]

    def model(self) -> ModelSettings:
        return ModelSettings(**self.among(ModelSettings))

    def method(self, **defaults: Any) -> MethodSettings:
        """The settings: the flags over the `defaults`. Of several modes, the last counts."""
        given: dict[str, Any] = defaults | self.among(MethodSettings) | {"options": self.options()}
        if "mode" in self.given:
            given["mode"] = self.given["mode"][-1]
        method = MethodSettings(**given)
        if method.mode:  # the flag of another built-in mode does no harm, but `--set` is exact
            parse_options(self._set(), method.mode.parameters, method.mode)
        return method

    def modes(self, **defaults: Any) -> tuple[MethodSettings, list[dict[str, Any]]]:
        """For `eval`. Gives the settings, and what each of several modes changes in them."""
        names = mode_names(self.given["mode"][-1]) if "mode" in self.given else []
        if len(names) < 2:
            return self.sweep(**defaults)
        modes, options = list(map(load_mode, names)), self.options()
        if len({mode.name for mode in modes}) < len(modes):
            raise InputError(f"--mode has one name twice: {', '.join(map(str, modes))}")
        check_modules_differ(method for mode in modes for method in mode.methods)
        known = {name: each for mode in modes for name, each in mode.parameters.items()}
        if unknown := self._set().keys() - known.keys():
            raise InputError(f"none of these modes has an option {min(unknown)}")
        if swept := [
            k for k, v in options.items() if k in known and known[k].is_number and "," in v
        ]:
            raise InputError(f"{settings.flag(swept[0])} cannot be swept with several modes")
        shared: dict[str, Any] = defaults | self.among(MethodSettings)
        del shared["mode"]
        every = [
            MethodSettings(
                mode=mode,
                options={k: options[k] for k in mode.parameters if k in options},
                **shared,
            )
            for mode in modes
        ]
        return every[0], [{"mode": each.mode, "options": each.options} for each in every]

    def options(self) -> dict[str, Any]:
        return self.prefixed(PREFIX) | self._set()

    def sweep(self, **defaults: Any) -> tuple[MethodSettings, list[dict[str, Any]]]:
        """For `eval`, where one number may be a list. Gives the settings, and each value."""
        mode = Chosen(self.among(MethodSettings)).method(**defaults).mode
        assert mode
        numbers = {name for name, each in (OPTIONS | mode.parameters).items() if each.is_number}
        swept = [(k, v) for k, v in self.options().items() if k in numbers and "," in v]
        if not swept:
            return self.method(**defaults), []
        (name, values), *others = swept
        if others:
            raise InputError(
                f"only one option can be swept, not also {settings.flag(others[0][0])}"
            )
        every = [
            Chosen(self.given | {"set": [*self.given.get("set", ()), f"{name}={value}"]}).method(
                **defaults
            )
            for value in values.split(",")
        ]
        for other, parameter in mode.parameters.items():
            if parameter.option.replaces == name and every[0].options.get(other) is not None:
                raise InputError(f"{settings.flag(other)} replaces {name}, so that cannot be swept")
        distinct = dict.fromkeys(each.options[name] for each in every)
        return every[0], [{name: value} for value in distinct] if len(distinct) > 1 else []

    def _set(self) -> dict[str, str]:
        pairs = [each.partition("=") for each in self.given.get("set", ())]
        if bare := next((name for name, sign, _ in pairs if not sign), None):
            raise InputError(f"--set takes NAME=VALUE, not {bare!r}")
        return {name.strip().replace("-", "_"): value for name, _, value in pairs}

    def prefixed(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in self.given.items() if k.startswith(prefix)}

    def among(self, kind: type) -> dict[str, Any]:
        return {f.name: self.given[f.name] for f in fields(kind) if f.name in self.given}


def _spelling(name: str) -> str:
    is_on_by_default = name == "gradient_checkpointing"
    return settings.flag(name) + (f"/{settings.flag(f'no_{name}')}" if is_on_by_default else "")


def with_flags(*panels: str) -> Callable[[Command], Command]:
    """Replaces a command's `chosen` parameter with those panels' flags."""
    added = [
        keyword(name, kind, typer.Option(_spelling(name), help=text, rich_help_panel=panel))
        for panel in panels
        for name, (kind, text) in _PANELS[panel].items()
    ]
    if "Method" in panels or "Check" in panels:
        added += option_flags(BUILT_IN.values() if "Method" in panels else CHECK.methods)

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.name != "chosen"]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            arguments = {each.name: given.pop(each.name) for each in own}
            command(chosen=Chosen({k: v for k, v in given.items() if v is not None}), **arguments)

        give_signature(wrapper, [*own, *added])
        return wrapper

    return decorate
