"""Loads a model and its processor through transformers' Auto classes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from transformers import (
    PROCESSOR_MAPPING,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
)

from volcano_ray.backends.transformers.core import BatchCore
from volcano_ray.backends.transformers.prompts import ProcessorPrompter
from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ENGINE_ONLY, MAX_PIXELS, ModelSettings
from volcano_ray.engine import hardware
from volcano_ray.engine.engine import Engine
from volcano_ray.models.loading.repository import Repository
from volcano_ray.models.loading.tokenizer_files import end_ids

_UNKNOWN_CONTEXT = 4096


def load_transformers(settings: ModelSettings) -> Engine[ProcessorPrompter, BatchCore]:
    """`settings` must be pinned, and name its device and dtype."""
    settings.refuse("--backend transformers", *ENGINE_ONLY)
    name, revision = settings.model_base, None
    if not name:
        name, revision = str(settings.model), settings.revision
    files = Repository(name, revision)
    if "mm_vision_tower" in (files.json("config.json") or {}):
        raise InputError(f"{name} is in the LLaVA authors' format, which only the engine reads")
    # All torch work is on one thread, loading too: a second OpenMP team would slow the first.
    thread = ThreadPoolExecutor(1, "engine")
    try:
        processor, model = thread.submit(_load, files, settings).result()
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        cause = str(error).replace("`trust_remote_code=True`", "--trust-remote-code").strip()
        raise InputError(f"transformers cannot load {settings.model}: {cause}") from error
    text = model.config.get_text_config(decoder=True)
    context = getattr(text, "max_position_embeddings", _UNKNOWN_CONTEXT)
    ends = end_ids(files, processor.tokenizer)
    model.generation_config = GenerationConfig(pad_token_id=ends[0])  # our sampler does the rest
    prompter = ProcessorPrompter(processor, context, ends, settings.max_pixels)
    return Engine(prompter, BatchCore(model, prompter, thread))


def _load(files: Repository, settings: ModelSettings) -> tuple[Any, Any]:
    device = hardware.choose_device(settings.device)
    hardware.prepare(device, settings.threads)
    source = str(files.folder or files.name)
    given = {"revision": _commit(files), "trust_remote_code": settings.trust_remote_code}
    model, loading = AutoModelForImageTextToText.from_pretrained(
        source,
        **given,
        dtype=getattr(torch, settings.dtype),
        device_map=device,
        output_loading_info=True,
    )
    if missing := sorted(loading["missing_keys"]):  # which transformers would leave random
        raise ValueError(f"it lacks the tensor {missing[0]}")
    if settings.model_base:
        from peft import PeftModel

        commit = _commit(Repository(str(settings.model), settings.revision))
        model = PeftModel.from_pretrained(model, str(settings.model), revision=commit)
        model = model.get_base_model()
    processor = _processor(model.config, source, given)
    if not getattr(processor, "chat_template", None):
        raise ValueError("it has no chat template")
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = settings.tiles
    elif settings.tiles:
        raise ValueError("--tiles has no use with it")
    is_tiled = any(
        hasattr(processor.image_processor, n) for n in ("max_patches", "image_grid_pinpoints")
    )
    if is_tiled and settings.max_pixels not in (None, MAX_PIXELS):
        raise ValueError("--max-pixels cannot bound its tiles, which only the engine can")
    return processor, model.eval()


def _commit(files: Repository) -> str:
    return "main" if files.folder else files.revision()


def _processor(config: Any, source: str, given: dict[str, Any]) -> Any:
    """Without its video part, which would need torchvision even to take an image."""
    own = PROCESSOR_MAPPING.get(type(config), None)
    if own is None or "video_processor" not in own.get_attributes():
        return AutoProcessor.from_pretrained(source, **given)
    parts = [part for part in own.get_attributes() if part != "video_processor"]
    changed = {
        "get_attributes": classmethod(lambda _: parts),
        "video_processor": SimpleNamespace(num_frames=None, fps=None),  # SmolVLM2 reads these
    }
    stills_only: Any = type(own.__name__, (own,), changed)
    return stills_only.from_pretrained(source, **given, video_processor=None)
