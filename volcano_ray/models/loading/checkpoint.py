"""Tells checkpoint formats apart by their contents, and presents each as the Hugging Face one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from volcano_ray.core.errors import InputError, unsupported
from volcano_ray.core.settings import ModelSettings
from volcano_ray.models.loading.bases import check_base, choose_base, declares_projector
from volcano_ray.models.loading.repository import WEIGHT_FILES, Repository, read_json
from volcano_ray.models.loading.weights import Weights

_ALTERING = ("pissa", "olora", "corda", "loftq")

_LLAMA_KEYS = (
    "attention_bias",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "mlp_bias",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "vocab_size",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    config: dict[str, Any]
    tokenizer_files: Repository
    processor_files: Repository
    read_weights: Callable[[], Weights]  # the only large download, so it waits until called


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    model = Repository(str(settings.model), settings.revision)
    model.require("config.json", "adapter_config.json")
    if adapter := model.adapter_config():
        return _with_adapter(model, adapter, settings)
    config = read_json(model.require("config.json"))
    if "mm_vision_tower" in config:
        return _full_or_projector(model, config, settings)
    if settings.model_base or settings.vision_tower:
        raise InputError(f"{model.name} is a whole model: drop --model-base and --vision-tower")
    return Checkpoint(
        config=config,
        tokenizer_files=model,
        processor_files=model,
        read_weights=lambda: Weights.of_repository(model),
    )


def _full_or_projector(
    model: Repository, config: dict[str, Any], settings: ModelSettings
) -> Checkpoint:
    # A full checkpoint may have a stale mm_projector.bin beside its shards.
    if model.has(*WEIGHT_FILES) or not model.has("mm_projector.bin"):
        if settings.model_base:
            raise InputError(f"{model.name} is no LoRA or projector: drop --model-base")
        return _original(model, config, settings, lambda: Weights.of_repository(model))
    if not settings.model_base:
        raise InputError(
            f"{model.name} holds only a projector, so it needs --model-base: the model that it "
            "was trained on (lmsys/vicuna-7b-v1.5 for LLaVA-1.5 7B)"
        )
    base = Repository(settings.model_base)
    return _original(model, config, settings, _over_base(model, base, "mm_projector.bin"))


def _over_base(model: Repository, base: Repository, projector_file: str) -> Callable[[], Weights]:
    """Reads the base's weights, and over them the model's projector, which a LoRA may lack.

    A wrong base is refused at once if its config shows it, and otherwise when its tensors do.
    """
    if declares_projector(base):
        check_base(model, base, has_projector=True)

    def read() -> Weights:
        weights = Weights.of_repository(base)
        check_base(model, base, has_projector=weights.has("projector."))
        if not weights.has("projector.") or model.optional(projector_file):
            weights.overlay(Weights.of_file(model.require(projector_file)))
        return weights

    return read


def _with_adapter(
    model: Repository, adapter: dict[str, Any], settings: ModelSettings
) -> Checkpoint:
    # These have ordinary tensors, but were trained on an altered base or cannot be merged.
    is_variant = str(adapter.get("init_lora_weights")).startswith(_ALTERING) or any(
        map(adapter.get, ("use_dora", "alora_invocation_tokens"))
    )
    if adapter.get("peft_type", "LORA") != "LORA" or is_variant:
        raise unsupported(f"{model.name}, an adapter other than plain LoRA,")
    config = model.json("config.json") or {}
    base = settings.model_base or str(choose_base(model, None))
    if "mm_vision_tower" in config:
        read_base = _over_base(model, Repository(base), "non_lora_trainables.bin")
        checkpoint = _original(model, config, replace(settings, model_base=base), read_base)
    else:
        checkpoint = open_checkpoint(replace(settings, model=base, revision=None, model_base=None))

    def read_weights() -> Weights:
        weights = checkpoint.read_weights()
        weights.merge_lora(Weights.of_file(model.require(*_ADAPTER_FILES)), adapter)
        return weights

    return replace(checkpoint, read_weights=read_weights)


def _original(
    model: Repository,
    config: dict[str, Any],
    settings: ModelSettings,
    read_own_weights: Callable[[], Weights],
) -> Checkpoint:
    """Opens the LLaVA authors' format: a flat config, which names the vision tower."""
    _check_is_llava_15(config)
    try:
        tower = Repository(settings.vision_tower or config["mm_vision_tower"])
        tower_config = read_json(tower.require("config.json"))
    except InputError as error:
        raise InputError(
            f"cannot find the vision tower of {model.name}: {error}. Name it with --vision-tower "
            "(openai/clip-vit-large-patch14-336 for LLaVA-1.5)."
        ) from error

    def read_weights() -> Weights:
        weights = read_own_weights()
        if not weights.has("vision."):  # a tower inside the checkpoint may have been trained
            clip = Weights.of_repository(tower)
            clip.discard(lambda name: not name.startswith(_TOWER_PARTS))
            weights.stored |= {
                f"vision.{n.removeprefix('vision.')}": s for n, s in clip.stored.items()
            }
        return weights

    if not str(tower_config.get("model_type")).startswith("clip"):
        raise unsupported(f"the vision tower {tower_config.get('model_type')!r}")
    with_class_token = config.get("mm_vision_select_feature") == "cls_patch"
    base = Repository(settings.model_base) if settings.model_base else model
    return Checkpoint(
        config={
            "model_type": "llava",
            "text_config": {"model_type": "llama"}
            | {key: config[key] for key in _LLAMA_KEYS if config.get(key) is not None},
            "vision_config": tower_config.get("vision_config", tower_config)
            | {"model_type": "clip_vision_model"},
            "vision_feature_layer": config.get("mm_vision_select_layer", -2),
            "vision_feature_select_strategy": "full" if with_class_token else "default",
            "tie_word_embeddings": config.get("tie_word_embeddings", False),
            "projector_layers": 2 if config.get("mm_projector_type") == "mlp2x_gelu" else 1,
            "image_aspect_ratio": config.get("image_aspect_ratio", "square"),
        },
        tokenizer_files=base,
        processor_files=tower,
        read_weights=read_weights,
    )


# A tower saved alone by transformers 5 has no `vision_model` level.
_TOWER_PARTS = ("vision.", "embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm.")


def _check_is_llava_15(config: dict[str, Any]) -> None:
    allowed: dict[str, tuple[object, ...]] = {
        "model_type": ("llava", "llava_llama", "llama"),
        "mm_projector_type": (None, "linear", "mlp2x_gelu"),
        "image_aspect_ratio": (None, "pad", "square"),
        "mm_use_im_start_end": (None, False),
    }
    for key, values in allowed.items():
        if config.get(key) not in values:
            raise unsupported(f"a LLaVA with {key} = {config.get(key)!r}")
