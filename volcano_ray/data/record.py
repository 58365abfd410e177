"""One conversation to train on, whose images are not yet read."""

from __future__ import annotations

from typing import NamedTuple

from volcano_ray.core.sample import ImageSource, Message, locate


class Record(NamedTuple):
    id: str
    place: str
    messages: tuple[Message, ...]  # questions and answers by turns
    system: str | None = None
    error: str | None = None

    @property
    def images(self) -> tuple[ImageSource, ...]:
        return tuple(image for message in self.messages for image in message.images)

    def located(self, root: str) -> Record:
        messages = (
            Message(m.role, m.text, tuple(locate(image, root) for image in m.images))
            for m in self.messages
        )
        return self._replace(messages=tuple(messages))
