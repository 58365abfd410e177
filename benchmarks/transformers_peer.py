"""Plain transformers as a Generator: one request at a time as the authors run it, or in batches."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from volcano_ray.core.chat import Completion, Conversation, Image, Request
from volcano_ray.models.families.base import Family
from volcano_ray.models.prompt import Piece, Tile


class TransformersPeer:
    """Gets the engine's own prompts and pixels. An image's features are reused while it lives."""

    def __init__(self, model: Any, family: Family, batch_size: int) -> None:
        self._model, self._family, self._batch_size = model, family, batch_size
        self._images: WeakKeyDictionary[Image, tuple[Sequence[Piece], dict[Tile, Tensor]]]
        self._images = WeakKeyDictionary()
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []

    def forget_images(self) -> None:
        self._images.clear()

    async def generate(self, request: Request) -> Completion:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)  # behind the other questions, whose stage has ended too
        self._waiting.append((request, loop.create_future()))
        return await self._waiting[-1][1]

    @torch.inference_mode()
    def logits(self, chat: Conversation, generated: list[int]) -> Tensor:
        """The float32 logits before each generated token."""
        if self._family.shape.rope_axes:
            return self._qwen_logits(chat, generated)
        ids = torch.tensor(generated[:-1], dtype=torch.long, device=self._model.device)
        embedded = torch.cat([self._embed(chat), self._model.get_input_embeddings()(ids)])
        logits = self._model(inputs_embeds=embedded[None], logits_to_keep=len(generated)).logits
        return logits[0, :, : self._family.shape.vocabulary].float()

    def _qwen_logits(self, chat: Conversation, generated: list[int]) -> Tensor:
        """From ids and pixels, so that transformers works out the positions itself."""
        model, family, image_id = self._model, self._family, self._model.config.image_token_id
        prompt = family.prompt(chat, {image: family.lay_out(image) for image in chat.images})
        keys = torch.tensor(
            [[max(key, -1) for key in (*prompt.keys, *generated[:-1])]], device=model.device
        )
        given = {
            "input_ids": keys.where(keys >= 0, image_id),
            "mm_token_type_ids": (keys < 0).int(),
        }
        if tiles := [tile for _, tile in prompt.tiles]:
            pixels = np.concatenate([tile.pixels for tile in tiles])
            given["pixel_values"] = torch.from_numpy(pixels).to(model.device, model.dtype)
            given["image_grid_thw"] = keys.new_tensor([[1, *tile.size] for tile in tiles])
        model.base_model.rope_deltas = None  # or a prompt with no image would get the last one's
        return model(**given, logits_to_keep=len(generated)).logits[0].float()

    def _flush(self) -> None:
        alike = defaultdict(list)
        for request, future in self._waiting:
            alike[request.sampling, request.blend].append((request, future))
        self._waiting = []
        for group in alike.values():
            for start in range(0, len(group), self._batch_size):
                requests, futures = zip(*group[start : start + self._batch_size], strict=True)
                try:
                    for future, done in zip(futures, self._complete(requests), strict=True):
                        future.set_result(done)
                except Exception as error:
                    futures[0].set_exception(error)
                    return

    @torch.inference_mode()
    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        sampling, stops, shape = requests[0].sampling, [self._family.end_ids[0]], self._family.shape
        inputs = [
            self._inputs(chats) for chats in zip(*(r.contexts for r in requests), strict=True)
        ]
        if requests[0].blend:
            generated = self._decode_blended(inputs, requests[0])
        else:
            generated = self._model.generate(
                **inputs[0],
                max_new_tokens=sampling.max_new_tokens,
                do_sample=False,
                eos_token_id=None if sampling.ignore_eos else list(stops),
                pad_token_id=min(stops),
                suppress_tokens=list(range(shape.vocabulary, shape.stored_vocabulary)) or None,
            )
        completions = []
        for ids in generated.tolist():
            ends = [] if sampling.ignore_eos else [at for at, id in enumerate(ids) if id in stops]
            ids = ids[: ends[0] + 1] if ends else ids
            text = self._family.codec.decode(ids).strip()
            completions.append(Completion(text, "stop" if ends else "length", 0, len(ids)))
        return completions

    def _decode_blended(self, inputs: list[dict[str, Any]], request: Request) -> Tensor:
        """One cached forward pass for each context and token, since `generate` cannot blend."""
        assert request.blend
        stops = torch.tensor([self._family.end_ids[0]], device=self._model.device)
        chosen: list[Tensor] = []
        while len(chosen) < request.sampling.max_new_tokens:
            outputs = []
            for each in inputs:
                positions = (each["attention_mask"].cumsum(1) - 1).clamp(min=0)
                positions = positions[:, -each["inputs_embeds"].shape[1] :]
                outputs.append(
                    self._model(**each, position_ids=positions, use_cache=True, logits_to_keep=1)
                )
            logits = torch.stack([output.logits[:, -1] for output in outputs]).float()
            steps = stops.new_full((logits.shape[1],), len(chosen))
            result = request.blend(logits[..., : self._family.shape.vocabulary], steps)
            blended = result[0] if isinstance(result, tuple) else result
            chosen.append(blended.argmax(-1))
            if (
                not request.sampling.ignore_eos
                and torch.isin(torch.stack(chosen), stops).any(0).all()
            ):
                break
            for each, output in zip(inputs, outputs, strict=True):
                each["inputs_embeds"] = self._model.get_input_embeddings()(chosen[-1][:, None])
                each["attention_mask"] = torch.nn.functional.pad(
                    each["attention_mask"], (0, 1), value=1
                )
                each["past_key_values"] = output.past_key_values
        return torch.stack(chosen, 1)

    def _inputs(self, chats: Sequence[Conversation]) -> dict[str, Any]:
        rows = [self._embed(chat) for chat in chats]
        masks = [row.new_ones(len(row), dtype=torch.long) for row in rows]
        return {
            name: torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_side="left")
            for name, values in (("inputs_embeds", rows), ("attention_mask", masks))
        }

    def _embed(self, chat: Conversation) -> Tensor:
        seen = {image: self._see(image) for image in chat.images}
        prompt = self._family.prompt(chat, {image: each[0] for image, each in seen.items()})
        features = {tile: value for _, each in seen.values() for tile, value in each.items()}
        ids = torch.tensor([max(key, 0) for key in prompt.keys], device=self._model.device)
        embedded = self._model.get_input_embeddings()(ids)
        for start, tile in prompt.tiles:
            embedded[start : start + tile.length] = features[tile]
        return embedded

    def _see(self, image: Image) -> tuple[Sequence[Piece], dict[Tile, Tensor]]:
        if image not in self._images:
            layout = self._family.lay_out(image)
            tiles = [piece for piece in layout if isinstance(piece, Tile)]
            pixels = torch.from_numpy(np.stack([tile.pixels for tile in tiles]))
            pixels = pixels.to(self._model.device, self._model.dtype)
            if self._model.config.model_type == "idefics3":
                pixels = pixels[None]
            features = self._model.get_image_features(pixel_values=pixels).pooler_output
            by_tile = torch.cat(list(features)).reshape(len(tiles), tiles[0].length, -1)
            self._images[image] = layout, dict(zip(tiles, by_tile, strict=True))
        return self._images[image]
