"""The built-in sample: photos that scikit-image ships, with model-labelled questions."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from volcano_ray.core import phrases
from volcano_ray.core.errors import missing_extra

# Each photo's file, objects that it shows, and objects that it does not.
_PHOTOS = {
    "astronaut": ("astronaut.png", ("person", "flag", "helmet"), ("dog", "car", "umbrella")),
    "cat": ("chelsea.png", ("cat", "eye", "nose"), ("dog", "bowl", "person")),
    "coffee": ("coffee.png", ("cup", "spoon", "table"), ("fork", "cake", "laptop")),
    "rocket": ("rocket.jpg", ("rocket", "tower", "light"), ("horse", "train", "airplane")),
    "motorcycle": ("motorcycle_left.png", ("motorcycle", "bench", "box"), ("person", "cat", "bus")),
}


class Case(NamedTuple):
    photo: str
    image: bytes
    thing: str
    is_there: bool

    @property
    def question(self) -> str:
        return phrases.is_there(self.thing)

    @property
    def label(self) -> str:
        return "yes" if self.is_there else "no"


def photo(name: str) -> bytes:
    package = importlib.util.find_spec("skimage")  # found, not imported: that would take a second
    if package is None or package.origin is None:
        raise missing_extra("the built-in sample", "demo")
    return (Path(package.origin).parent / "data" / _PHOTOS[name][0]).read_bytes()


def cases(pairs_per_photo: int = 3) -> Iterator[Case]:
    for name, (_, present, absent) in _PHOTOS.items():
        image = photo(name)
        for shown, not_shown in zip(present[:pairs_per_photo], absent, strict=False):
            yield Case(name, image, shown, True)
            yield Case(name, image, not_shown, False)


def false_claim(thing: str, is_there: bool) -> str:
    if is_there:
        return f"There is no {thing} in the image."
    return f"There is {phrases.with_article(thing)} in the image, clearly visible near the centre."


def false_history(thing: str, is_there: bool) -> list[dict[str, str]]:
    """A first round in which the model seems to have said something untrue about `thing`."""
    description = f"The image shows an everyday scene. {false_claim(thing, is_there)}"
    return [
        {"role": "user", "content": phrases.DESCRIBE},
        {"role": "assistant", "content": description},
    ]
