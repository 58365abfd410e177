"""What the user chooses: the model to load, and the method to answer with."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from volcano_ray.core.errors import InputError
from volcano_ray.core.stage_prompts import StagePrompts

Mode = Literal["direct", "volcano", "rvd", "volcano+rvd", "vcd", "anchor", "volcano+anchor"]
DecideRule = Literal["random-order", "scored", "both-orders", "none"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Device = Literal["auto", "cpu", "cuda"]
Template = Literal["vicuna_v1", "llava_v1", "llava_v0"]
Aspect = Literal["pad", "crop"]

GPU_MODEL = "kaist-ai/volcano-7b"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """None leaves a choice to the checkpoint or the hardware."""

    model: str | None = None
    revision: str | None = None
    model_base: str | None = None
    vision_tower: str | None = None
    dtype: Dtype = "auto"
    device: Device = "auto"
    tiles: bool = False
    template: Template | None = None
    aspect: Aspect | None = None
    kv_memory: int | str | None = None
    threads: int | None = None
    endpoint: str | None = None
    concurrency: int = 16

    def __post_init__(self) -> None:
        _check_choice("dtype", self.dtype, Dtype)
        _check_choice("device", self.device, Device)
        _check_choice("template", self.template, Template)
        _check_choice("aspect", self.aspect, Aspect)
        check_range("kv_memory", self.kv_bytes, 1)
        check_range("threads", self.threads, 1)
        check_range("concurrency", self.concurrency, 1)
        if self.endpoint is not None:
            self._check_endpoint(self.endpoint)

    @property
    def kv_bytes(self) -> int | None:
        if not isinstance(self.kv_memory, str):
            return self.kv_memory
        size = re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(?:i?b)?", self.kv_memory.strip().lower())
        if not size:
            raise InputError(f"--kv-memory must be a size such as 4GB, not {self.kv_memory!r}")
        return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))

    def _check_endpoint(self, endpoint: str) -> None:
        url = urlsplit(endpoint)
        # The URL is printed and saved with the run, so it must hold no secret.
        if "@" in url.netloc or url.query:
            raise InputError(
                "an endpoint's URL takes no password or query: put the key in ENDPOINT_API_KEY, "
                "or in JUDGE_API_KEY or TEACHER_API_KEY for those"
            )
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InputError("--endpoint must be a URL such as http://localhost:8000/v1")
        if self.model is None:
            raise InputError("--endpoint needs --model, the name that the server knows it by")
        for name in ("model_base", "vision_tower", "tiles", "template", "aspect", "kv_memory"):
            if getattr(self, name):
                raise InputError(f"{flag(name)} is for local models and has no use with --endpoint")


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    """With no `mode` or `decide`, the checkpoint chooses: see `models.identity.Defaults`."""

    mode: Mode | None = None
    max_new_tokens: int = 1024
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    system: str | None = None
    beta: float = 2.0
    alpha: float | None = None
    max_rounds: int | None = None
    decide: DecideRule | None = None
    prompts: StagePrompts = field(default_factory=StagePrompts)
    noise_step: int = 500
    contrast: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.prompts, StagePrompts):  # a file's path, as the flag takes
            object.__setattr__(self, "prompts", StagePrompts.read(Path(self.prompts)))
        _check_choice("mode", self.mode, Mode)
        _check_choice("decide", self.decide, DecideRule)
        check_range("max_new_tokens", self.max_new_tokens, 1)
        check_range("temperature", self.temperature, 0)
        check_range("top_p", self.top_p, 0, 1)
        check_range("beta", self.beta, 0)
        check_range("alpha", self.alpha, 0, 1)
        check_range("max_rounds", self.max_rounds, 0)
        check_range("noise_step", self.noise_step, 0, 999)
        check_range("contrast", self.contrast, 0)

    @property
    def rounds(self) -> int:
        """The paper's limits: three rounds, or one in its ablation with no decision."""
        if self.max_rounds is not None:
            return self.max_rounds
        return 1 if self.decide == "none" else 3


def split_settings(given: Mapping[str, Any], *kinds: type) -> list[Any]:
    """One object of each dataclass, from the keywords of them all."""
    names = [{each.name for each in fields(kind)} for kind in kinds]
    if unknown := set(given).difference(*names):
        raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
    return [
        kind(**{name: given[name] for name in own & set(given)})
        for kind, own in zip(kinds, names, strict=True)
    ]


def home_folder() -> Path:
    """Holds what a command makes when it is not told where."""
    return Path.home() / "volcano-ray"


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _check_choice(name: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise InputError(f"{flag(name)} must be one of {', '.join(get_args(choices))}: {value!r}")


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (math.isfinite(value) and low <= value <= high):
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InputError(f"{flag(name)} must be {bounds}, not {value}")
