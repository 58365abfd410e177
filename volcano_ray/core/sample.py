"""One row of input as a conversation whose images are not yet read."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import PIL.Image

from volcano_ray.core.chat import Conversation, Image, Turn
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.images import load_image

type ImageSource = str | bytes | Image  # a path or URL as the row has it, or the content
PLACEHOLDER = "<image>"  # in LLaVA's and LLaMA-Factory's files
IMAGE_KEYS = ("image", "images")  # of a row, or of one of its turns
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Sample:
    """One row of input, or one conversation to train on. Its images are not yet read."""

    id: str | int
    messages: tuple[Turn[ImageSource], ...] = ()
    system: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # carried through to the output
    error: str | None = None  # why the row cannot be asked
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the run's MethodSettings

    @property
    def images(self) -> tuple[ImageSource, ...]:
        return tuple(image for message in self.messages for image in message.images)

    def with_images(self, change: Callable[[ImageSource], ImageSource]) -> Sample:
        messages = (replace(m, images=tuple(map(change, m.images))) for m in self.messages)
        return replace(self, messages=tuple(messages))

    def located(self, root: str) -> Sample:
        return self.with_images(lambda image: locate(image, root))

    def conversation(self, load: Callable[[ImageSource], Image]) -> Conversation:
        if self.error:
            raise SampleError(self.error)
        turns = (Turn(m.role, m.text, tuple(map(load, m.images))) for m in self.messages)
        return Conversation(tuple(turns), self.system)

    @classmethod
    def asking(cls, id: str, image: str, question: str, columns: Mapping[str, Any]) -> Sample:
        """One question about one image, both of which become columns too."""
        asked = {"image": image, "question": question}
        return replace(cls.from_row(id, asked), columns={**asked, **columns})

    @classmethod
    def from_row(cls, id: str | int, row: Mapping[str, Any]) -> Sample:
        """Reads `image(s)`, `question`, `history` and `messages`. A bad row keeps its cause."""
        try:
            messages, system = _read_row(row)
        except InputError as error:
            return cls(id, error=str(error))
        return cls(id, messages, system)


@dataclass(frozen=True)
class Outcome:
    """A sample's answer, or the reason that it has none."""

    answer: str | None = None
    error: str | None = None
    trace: dict[str, Any] | None = None
    image_digests: tuple[str, ...] = ()


def locate(source: ImageSource, root: str) -> ImageSource:
    """Makes a relative path one under `root`, which may be a URL."""
    if not isinstance(source, str) or "://" in source or source.startswith("data:"):
        return source
    path = os.path.join(root, os.path.expanduser(source))
    return path if "://" in path else os.path.normpath(path)


def carried_name(column: str, columns: Collection[str]) -> str:
    """An input's own `answer`, `error` or `trace` is kept as `input_answer` and so on."""
    name = column
    while name in ("answer", "error", "trace") or (name != column and name in columns):
        name = f"input_{name}"
    return name


def turns_of(row: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*_entries(row, "history"), *_entries(row, "messages")]


def _read_row(row: Mapping[str, Any]) -> tuple[tuple[Turn, ...], str | None]:
    entries = turns_of(row)
    if row.get("question") not in (None, ""):
        entries.append({"role": "user", "content": row["question"]})
    elif not _entries(row, "messages"):
        raise InputError("the row has no question")
    messages, system = [], []
    for entry in entries:
        role = str(entry.get("role")).strip().lower()
        text, images = _content(entry.get("content"))
        if beside := _images_in(entry, *IMAGE_KEYS):  # as Ollama has them
            given = images + _images_in(row, "image" if "image" in row else "images")
            images += tuple(image for image in beside if image not in given)
        if images and role != "user":
            raise InputError(f"only a user's message can hold an image, and this is {role!r}")
        if role in ("system", "developer"):
            system.append(text)
        elif role == "user":
            messages.append(Turn("user", text, images))
        elif role == "assistant":
            messages.append(Turn("assistant", text))
        else:
            raise InputError(f"a message's role must be user, assistant or system, not {role!r}")
    if not messages or messages[-1].role != "user":
        raise InputError("the conversation must end with the user's question")
    if not messages[-1].text and not messages[-1].images:
        raise InputError("the question is empty")
    first = next(index for index, message in enumerate(messages) if message.role == "user")
    image = row.get("image")
    if "image" not in row:
        messages = place_images(messages, image_sources(row.get("images")))
    elif not (isinstance(image, str) and not image and _entries(row, "messages")):
        images = image_sources(image) + messages[first].images
        messages[first] = replace(messages[first], images=images)
    return tuple(messages), "\n".join(system) if system else None


def place_images(messages: Sequence[Turn], waiting: tuple[ImageSource, ...]) -> list[Turn]:
    """Puts a row's images into its turns.

    Each takes the place of a user's `<image>`, and those left over join the first question.
    Placeholders beyond the images are the writer's own text.
    """
    placed = list(messages)
    asking = [at for at, message in enumerate(placed) if message.role == "user"]
    for at in asking:
        if count := min(placed[at].text.count(PLACEHOLDER), len(waiting)):
            text = placed[at].text.replace(PLACEHOLDER, "", count).strip()
            placed[at] = Turn("user", text, placed[at].images + waiting[:count])
            waiting = waiting[count:]
    if waiting and asking:
        placed[asking[0]] = replace(placed[asking[0]], images=placed[asking[0]].images + waiting)
    return placed


def _entries(row: Mapping[str, Any], column: str) -> Sequence[Mapping[str, Any]]:
    value = row.get(column)
    if isinstance(value, str):  # a spreadsheet cell holds the list as JSON
        try:
            value = json.loads(value.strip() or "null")
        except (ValueError, RecursionError) as error:
            raise InputError(f"`{column}` is not valid JSON: {error}") from error
    if value is None:
        return ()
    if not isinstance(value, list | tuple) or not all(isinstance(v, Mapping) for v in value):
        raise InputError(f"`{column}` must be a list of objects with `role` and `content`")
    return value


def _images_in(cells: Mapping[str, Any], *names: str) -> tuple[ImageSource, ...]:
    values = map(cells.get, names)
    return image_sources([each for each in values if not isinstance(each, str) or each.strip()])


def _content(content: Any) -> tuple[str, tuple[ImageSource, ...]]:
    if isinstance(content, str):
        return valid_text(content), ()
    if not isinstance(content, list | tuple):
        raise InputError(f"a question or message must be text, not {content!r:.60}")
    texts: list[str] = []
    images: list[ImageSource] = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(valid_text(text))
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                images.extend(image_sources(url))
            case _:
                raise InputError(f"a content part must be text or image_url, not {part!r:.60}")
    return "\n".join(texts), tuple(images)


def valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: {error}") from error
    return text.replace("\r\n", "\n").strip()


def image_sources(value: Any) -> tuple[ImageSource, ...]:
    match value:
        case None:
            return ()
        case str() if not value.strip():
            raise InputError("the row's image is empty")
        case str() if len(value) > _LONGEST_PATH and ":" not in value[:_LONGEST_PATH]:
            raise InputError(
                "the image is too long for a path. Base64 needs data:;base64, before it"
            )
        case str():
            return (value.strip(),)
        case os.PathLike():
            return (os.fspath(value),)
        case bytes() | Image():
            return (value,)
        case {"bytes": bytes(image) | str(image)} | {"path": str(image)}:  # Hugging Face's struct
            return (image,)
        case list() | tuple():
            return tuple(image for each in value for image in image_sources(each))
        case PIL.Image.Image():
            return (load_image(value),)
        case _ if getattr(value, "dtype", None) == "uint8":  # as ray.data.read_images gives
            with suppress(TypeError, ValueError, AttributeError):
                return (load_image(PIL.Image.fromarray(value)),)
    raise InputError(f"an image must be a path, a URL or a file's bytes, not {value!r:.60}")
