"""A tokenizer under which text stays text: control tokens enter a prompt only by id."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from volcano_ray.core.errors import InputError
from volcano_ray.models.loading.repository import Repository

_KEPT_TEXTS, _LONGEST_KEPT = 2048, 1024


class TextCodec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._full = tokenizer
        self._plain = self.without_leading_marker(added_tokens=[])
        self._encode_again = lru_cache(_KEPT_TEXTS)(partial(_encode, self._plain))

    def without_leading_marker(self, **changes: Any) -> Tokenizer:
        spec = json.loads(self._full.to_str())
        spec |= {"post_processor": None, "padding": None, "truncation": None, **changes}
        for stage in ("normalizer", "pre_tokenizer"):
            spec[stage] = _without_leading_marker(spec[stage])
        return Tokenizer.from_str(json.dumps(spec))

    @classmethod
    def read(cls, files: Repository) -> TextCodec:
        path = files.require("tokenizer.json", "tokenizer.model")
        try:
            if path.suffix == ".json":
                return cls(Tokenizer.from_file(str(path)))
            from transformers import LlamaTokenizer

            return cls(LlamaTokenizer.from_pretrained(path.parent).backend_tokenizer)
        except Exception as error:  # tokenizers raises a bare Exception
            raise InputError(f"cannot read the tokenizer in {path}: {error}") from error

    def as_json(self) -> str:
        return self._full.to_str()

    def size(self, *, with_added_tokens: bool) -> int:
        return (self._full if with_added_tokens else self._plain).get_vocab_size()

    def control(self, token: str) -> int:
        if (found := self._full.token_to_id(token)) is None:
            raise InputError(f"the model's tokenizer lacks the token {token}")
        return found

    def encode(self, text: str) -> list[int]:
        """Token ids, with nothing added: write a space for SentencePiece's leading marker."""
        is_short = len(text) <= _LONGEST_KEPT  # the system prompt comes with every request
        return list(self._encode_again(text)) if is_short else _encode(self._plain, text)

    def markup(self, text: str) -> list[int]:
        """Token ids of our own text, in which control tokens count."""
        return self._full.encode(text, add_special_tokens=False).ids

    def with_marker(self, text: str, *, is_first: bool) -> str:
        """Adds a space where the tokenizer would: at a prompt's start, or after a control token."""
        return f" {text}" if text and self._marks[is_first, text[0] == " "] else text

    @cached_property
    def _marks(self) -> dict[tuple[bool, bool], bool]:
        control = next(iter(self._full.get_added_tokens_decoder().values())).content
        return {
            (not before, word != "a"): self.markup(before + word)
            != self.markup(before) + self.encode(word)
            for before in ("", control)
            for word in ("a", " a")
        }

    def decode(self, ids: Sequence[int]) -> str:
        return self._full.decode(ids, skip_special_tokens=True)

    def piece(self, token: int) -> str:
        """A token's text as it reads after another, with its leading space."""
        before = self.encode(":")
        whole = self._full.decode([*before, token], skip_special_tokens=False)
        return whole.removeprefix(self.decode(before))

    def stream(self) -> Callable[[int], str]:
        """Gives the text that each further token adds; none while a character is incomplete."""
        stream = DecodeStream(skip_special_tokens=True)

        def step(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._full, token) or ""
            except Exception:  # an invalid byte changed text that was already given out
                stream = DecodeStream(skip_special_tokens=True)
                return "\N{REPLACEMENT CHARACTER}"

        return step


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text).ids


def _without_leading_marker(stage: Any) -> Any:
    match stage:
        case {"type": "Prepend"}:
            return None
        case {"type": "Metaspace"}:
            return stage | {"prepend_scheme": "never"}
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in stage else "pretokenizers"
            return stage | {key: list(filter(None, map(_without_leading_marker, stage[key])))}
    return stage
