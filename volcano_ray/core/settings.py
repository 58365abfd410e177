"""Which model to load and how, and the checks that other settings share."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from volcano_ray.core.errors import InputError

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["int8"]
Backend = Literal["engine", "transformers"]
Device = Literal["auto", "cpu", "cuda"]
Template = Literal["vicuna_v1", "llava_v1", "llava_v0"]
Aspect = Literal["pad", "crop"]

GPU_MODEL = "kaist-ai/volcano-7b"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_PIXELS = 1280 * 1280  # the default, for models that take an image at any size
ENGINE_ONLY = "vision_tower", "quantize", "template", "aspect", "kv_memory"
_LOCAL_ONLY = *ENGINE_ONLY, "model_base", "tiles", "backend", "max_pixels", "trust_remote_code"


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Which model to load, and how. None leaves a choice to the checkpoint or hardware."""

    model: str | None = None
    revision: str | None = None
    model_base: str | None = None
    vision_tower: str | None = None
    backend: Backend | None = None
    trust_remote_code: bool = False
    dtype: Dtype = "auto"
    quantize: Quantization | None = None
    device: Device = "auto"
    tiles: bool = False
    max_pixels: int | None = None
    template: Template | None = None
    aspect: Aspect | None = None
    kv_memory: int | str | None = None
    threads: int | None = None
    endpoint: str | None = None
    concurrency: int = 16

    def __post_init__(self) -> None:
        _check_choice("backend", self.backend, Backend)
        _check_choice("dtype", self.dtype, Dtype)
        _check_choice("quantize", self.quantize, Quantization)
        _check_choice("device", self.device, Device)
        _check_choice("template", self.template, Template)
        _check_choice("aspect", self.aspect, Aspect)
        check_range("kv_memory", self.kv_bytes, 1)
        check_range("max_pixels", self.max_pixels, 1)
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

    def refuse(self, what: str, *names: str) -> None:
        """Raises if any of these settings is given, as `what` would ignore it."""
        for name in names:
            if getattr(self, name):
                raise InputError(f"{flag(name)} has no use with {what}")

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
        self.refuse("--endpoint: it is for local models", *_LOCAL_ONLY)


def take[Settings](kind: type[Settings], given: dict[str, Any]) -> Settings:
    """Makes the dataclass from its keywords, which are removed from `given`."""
    return kind(**{f.name: given.pop(f.name) for f in fields(kind) if f.name in given})  # type: ignore[arg-type]


def home_folder() -> Path:
    """Holds what a command makes when it is not told where."""
    return Path.home() / "volcano-ray"


def flag(setting: str) -> str:
    return "--" + setting.rstrip("_").replace("_", "-")


def _check_choice(name: str, value: str | None, choices: Any) -> None:
    if value is not None and value not in get_args(choices):
        raise InputError(f"{flag(name)} must be one of {', '.join(get_args(choices))}: {value!r}")


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (math.isfinite(value) and low <= value <= high):
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        bounds = "a finite number" if (low, high) == (-math.inf, math.inf) else bounds
        raise InputError(f"{flag(name)} must be {bounds}, not {value}")
