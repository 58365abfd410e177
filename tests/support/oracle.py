"""Plain transformers, with prompts and pixels built here and none of the product's code."""

import io

import numpy as np
import PIL.Image
import sentencepiece
import torch
from scipy.spatial.distance import jensenshannon
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoModelForImageTextToText, AutoProcessor

VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def pictures(chat):
    return [PIL.Image.open(io.BytesIO(image.data)).convert("RGB") for image in chat.images]


class Oracle:
    vocabulary = None

    def __init__(self, model, dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self._features = {}

    @torch.inference_mode()
    def logits(self, chat, generated):
        """The logits before each generated token, from one uncached pass."""
        ids, pixels = self.inputs(chat)
        ids = torch.tensor([ids + list(generated[:-1])])
        embedded = self.model.get_input_embeddings()(ids)
        if pixels is not None:
            if chat.images not in self._features:
                found = self.model.get_image_features(pixel_values=pixels).pooler_output
                self._features[chat.images] = torch.cat(list(found)).flatten(0, -2)
            is_image = ids == self.model.config.image_token_id
            is_image[0, ids.shape[1] - len(generated) + 1 :] = False
            embedded[is_image] = self._features[chat.images]
        logits = self.model(inputs_embeds=embedded, logits_to_keep=len(generated)).logits
        return logits[0, :, : self.vocabulary]

    @torch.inference_mode()
    def generate(self, chat, count):
        ids, pixels = self.inputs(chat)
        output = self.model.generate(
            input_ids=torch.tensor([ids]),
            pixel_values=pixels,
            max_new_tokens=count,
            do_sample=False,
        )
        return output[0, len(ids) :].tolist()

    def rvd(self, full, residual, blind, generated, beta=2.0, alpha=None):
        """Three naive passes, blended step by step in float64."""
        passes = [self.logits(each, generated).double() for each in (full, residual, blind)]
        blended, alphas = [], []
        for with_history, seeing, guessing in zip(*passes, strict=True):
            tau = jensenshannon(seeing.softmax(0).numpy(), guessing.softmax(0).numpy()) ** 2
            alphas.append(min(beta * tau, 1.0) if alpha is None else alpha)
            blended.append(alphas[-1] * seeing + (1 - alphas[-1]) * with_history)
        return torch.stack(blended).float(), alphas

    def anchor(self, full, residual, blind, generated):
        """The rule in docs/methods.md, token by token."""
        passes = [
            self.logits(each, generated).double().softmax(1) for each in (full, residual, blind)
        ]
        picks, alphas = [], []
        for step, (history, seeing, guessing) in enumerate(zip(*passes, strict=True)):
            order, moved = history.argsort(descending=True).tolist(), torch.zeros_like(history)
            rank = seeing.argsort(descending=True).tolist().index(order[0])
            for token in (history > 0.001).nonzero() if rank < 64 else ():
                moved[token] = 0.8 * max(seeing[token] - guessing[token], 0)
            for token in order[:3] if step == 0 and rank < 5 else ():
                moved[token] = 0.8 * history.max() * seeing[token]
            alphas.append(moved.sum().item())
            picks.append(((1 - alphas[-1]) * history + moved).argmax().item())
        return picks, alphas


class SmolVlmOracle(Oracle):
    def __init__(self, model, dtype=torch.float32):
        super().__init__(model, dtype)
        self.processor = AutoProcessor.from_pretrained(model)

    def answer_ids(self, text):
        return self.processor.tokenizer.encode(f" {text}", add_special_tokens=False)

    def inputs(self, chat, tiles=False):
        messages = [
            {
                "role": turn.role,
                "content": [{"type": "image"}] * len(turn.images)
                + [{"type": "text", "text": turn.text}],
            }
            for turn in chat.turns
        ]
        if chat.system:
            messages.insert(
                0, {"role": "system", "content": [{"type": "text", "text": chat.system}]}
            )
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        given = self.processor(
            text=text, images=pictures(chat) or None, do_image_splitting=tiles, return_tensors="pt"
        )
        return given["input_ids"][0].tolist(), given.get("pixel_values")


class LlavaOracle(Oracle):
    """Follows the training code's rules, with SentencePiece itself."""

    vocabulary = 32000

    def __init__(self, folder):
        super().__init__(folder)
        self.pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        spec = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
        spec.normalizer_spec.add_dummy_prefix = False
        self.unmarked = sentencepiece.SentencePieceProcessor(model_proto=spec.SerializeToString())

    def answer_ids(self, text):
        return self.pieces.encode(text)

    def inputs(self, chat):
        prompt = (chat.system or VICUNA) + " "
        for turn in chat.turns:
            if turn.role == "user":
                prompt += "USER: " + "<image>\n" * len(turn.images) + turn.text + " "
            else:
                prompt += f"ASSISTANT: {turn.text}</s>"
        ids = [1]
        for index, side in enumerate((prompt + "ASSISTANT:").split("<image>")):
            first, *later = side.split("</s>")
            ids += [32000] * (576 if index else 0) + self.pieces.encode(first)
            for text in later:
                ids += [2, *self.unmarked.encode(text)]
        pixels = [padded_pixels(picture) for picture in pictures(chat)]
        return ids, torch.stack(pixels) if pixels else None


def padded_pixels(picture):
    side = max(picture.size)
    square = PIL.Image.new("RGB", (side, side), (122, 116, 104))
    square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
    levels = np.asarray(square.resize((336, 336), PIL.Image.Resampling.BICUBIC)) / 255
    levels = (levels - (0.48145466, 0.4578275, 0.40821073)) / (0.26862954, 0.26130258, 0.27577711)
    return torch.from_numpy(levels).permute(2, 0, 1).float()
