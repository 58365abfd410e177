"""Joins prompts into the arguments of one call of `generate`."""

import inspect
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from volcano_ray.backends.transformers.prompts import Pictures, ProcessedPrompt

_FEATURES = "mm_encoder_outputs"
_RECENT_PICTURES = 64  # whose features outlive their prompts, for a method's next stage


class Collator:
    def __init__(self, model: Any, pad_id: int) -> None:
        self._model, self._pad_id = model, pad_id
        self.recent: deque[Pictures] = deque(maxlen=_RECENT_PICTURES)
        self._encode = getattr(model.base_model, "get_image_features", None)
        takes_features = _FEATURES in inspect.signature(model.forward).parameters
        self._encode = self._encode if takes_features else None

    def encode(self, pictures: Pictures) -> bool:
        """Runs the vision tower, once for all prompts, if the model takes its output."""
        if not self._encode or "pixel_values" not in pictures.inputs:
            return False
        inputs, taken = self._moved(pictures.inputs), inspect.signature(self._encode).parameters
        found = self._encode(**{k: v for k, v in inputs.items() if k in taken}, return_dict=True)
        # The tower's own states are large, and the decoder reads none of them.
        found = type(found)(**{k: v for k, v in found.items() if "hidden_state" not in k})
        small = {name: value for name, value in inputs.items() if "pixel" not in name}
        pictures.inputs = small | {_FEATURES: found}
        self.recent.append(pictures)
        return True

    def arguments(self, prompts: Sequence[ProcessedPrompt]) -> dict[str, Any]:
        by_token = [_by_token(prompt) for prompt in prompts]
        arguments: dict[str, Any] = {
            name: pad_sequence(
                [each[name] for each in by_token],
                batch_first=True,
                padding_value=self._pad_id if name == "input_ids" else 0,
                padding_side="left",
            )
            for name in by_token[0]
        }
        seen = [prompt.pictures.inputs for prompt in prompts if prompt.pictures.inputs]
        for name in seen[0] if seen else ():
            arguments[name] = _joined([each[name] for each in seen])
        if _FEATURES in arguments:
            arguments[_FEATURES] = {"image": arguments[_FEATURES]}
        return self._moved(arguments)

    def _moved(self, arguments: dict[str, Any]) -> dict[str, Any]:
        device, dtype = self._model.device, self._model.dtype
        return arguments | {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in arguments.items()
            if torch.is_tensor(value)
        }


def outline(pictures: Pictures) -> Hashable:
    """Pictures with equal outlines can be joined."""
    values = (getattr(each, "pooler_output", each) for each in pictures.inputs.values())
    return tuple(each.shape[1:] for each in values if torch.is_tensor(each))


def _by_token(prompt: ProcessedPrompt) -> dict[str, Tensor]:
    """Tokens that were added to the processor's are text, as its last one is."""
    places = torch.arange(len(prompt.keys))
    extended = {name: own[places.clamp(max=len(own) - 1)] for name, own in prompt.by_token.items()}
    return extended | {"input_ids": torch.tensor(prompt.keys)}


def _joined(values: Sequence[Any]) -> Any:
    """One after another along the images, whether they are tensors, lists or a tower's outputs."""
    first = values[0]
    if torch.is_tensor(first):
        return torch.cat(list(values))
    if not isinstance(first, dict):
        return list(chain(*values))
    joined = {}
    for name in (name for name, value in first.items() if value is not None):
        parts = [each[name] for each in values]
        is_by_layer = name.startswith("deepstack")
        joined[name] = (
            list(map(_joined, zip(*parts, strict=True))) if is_by_layer else _joined(parts)
        )
    return type(first)(**joined)
