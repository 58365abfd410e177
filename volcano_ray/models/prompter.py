"""What any local backend needs of a model, to turn conversations into tokens and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from volcano_ray.core import thinking
from volcano_ray.core.chat import Conversation, Image, Turn
from volcano_ray.models.prompt import Layouts, Piece, Prompt
from volcano_ray.models.text import TextCodec

if TYPE_CHECKING:
    from volcano_ray.models.grammar import Grammar, Grammars

_TAIL = 4  # tokens of a prompt, which tell how an answer follows it


class Prompter(ABC):
    """Thread-safe, with no weights."""

    codec: TextCodec
    end_ids: Sequence[int]  # each ends an answer, and the first is the usual one
    stops: tuple[str, ...] = ()  # texts that also end one
    is_slow = False  # so that `prompt` must run in a thread

    @property
    @abstractmethod
    def context(self) -> int:
        """The most tokens of a prompt and its answer."""

    @abstractmethod
    def lay_out(self, image: Image) -> Sequence[Piece]:
        """Decodes an image into its tiles and the tokens that frame them."""

    @abstractmethod
    def prompt(self, chat: Conversation, layouts: Layouts) -> Prompt: ...

    def answer_ids(self, text: str) -> list[int]:
        """An answer as it follows a prompt, without its end token."""
        return self.codec.encode(text if self._ending[-1:].isspace() else f" {text}")

    @property
    def opens_thinking(self) -> bool:
        return self._ending.rstrip().endswith(thinking.OPEN)

    def without_thinking(self, prompt: Prompt) -> Prompt:
        """Closes the thinking that a prompt opens, so that the answer comes at once."""
        if not self.opens_thinking:
            return prompt
        keys = prompt.keys
        while self.codec.decode(keys[-1:]).isspace():
            keys = keys[:-1]
        return replace(prompt, keys=(*keys, *self.codec.markup(f"\n\n{thinking.CLOSE}\n\n")))

    def grammar(self, schema: str) -> Grammar:
        return self._grammars.start(schema)

    @cached_property
    def _grammars(self) -> Grammars:
        from volcano_ray.models.grammar import Grammars

        return Grammars(self.codec.as_json(), self.end_ids)

    @cached_property
    def _ending(self) -> str:
        keys = self.prompt(Conversation((Turn("user", "Hello"),)), {}).keys
        return self.codec.decode(keys[-_TAIL:])
