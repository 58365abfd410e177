"""Finds COCO's objects in a caption, for CHAIR."""

import re
from collections.abc import Iterator

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()
# Two words that name one thing. The last two name no object, and so hide a false match.
_COMPOUNDS = (
    "motor bike,motor cycle,air plane,traffic light,street light,traffic signal,stop light,"
    "fire hydrant,stop sign,parking meter,suit case,sports ball,baseball bat,baseball glove,"
    "tennis racket,wine glass,hot dog,cell phone,mobile phone,teddy bear,hair drier,"
    "potted plant,laptop computer,home plate,train track"
).split(",")
_PAIRS = {
    **{pair: pair for pair in _COMPOUNDS},
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
}
_IRREGULAR = {"people": "person", "geese": "goose", "mice": "mouse", "oxen": "ox"}
_PLURAL_ENDINGS = (
    ("", "s"),
    ("", "es"),
    ("y", "ies"),
    ("f", "ves"),
    ("fe", "ves"),
    ("man", "men"),
    ("child", "children"),
)
# The official code's singulariser spoils these words, or leaves them plural.
_OFFICIALLY_MISSED = {"bus", "minibus", "airbus", "ties", "canoes", "magpies", "collies", "doggies"}


class ObjectFinder:
    def __init__(self, synonyms: str, *, official: bool) -> None:
        """`synonyms` has a line for each category: its name, then its other names."""
        self._official = official
        self._categories: dict[str, str] = {}
        for line in filter(str.strip, synonyms.splitlines()):
            # Officially a stray space or capital stays in a name, which then never matches.
            names = (
                line.strip().split(", ")
                if official
                else [n.strip().lower() for n in line.split(",")]
            )
            self._categories |= dict.fromkeys(names, names[0])
        known = {word for name in (*self._categories, *_PAIRS) for word in name.split()}
        self._singulars = {
            word.removesuffix(one) + many: word
            for word in sorted(known, key=len)
            for one, many in _PLURAL_ENDINGS
            if word.endswith(one) and (many != "es" or word.endswith(("s", "x", "o", "ch", "sh")))
        } | _IRREGULAR

    @property
    def categories(self) -> set[str]:
        return set(self._categories.values())

    def find(self, caption: str) -> list[str]:
        """The category of each mention, repeats included."""
        tokens = re.findall(r"[a-z]+(?:-[a-z]+)*|\S", caption.lower())
        terms = list(_merged([self._singular(token) for token in tokens]))
        if "toilet" in terms:
            terms = [term for term in terms if term != "seat"]
        return [self._categories[term] for term in terms if term in self._categories]

    def _singular(self, token: str) -> str:
        if self._official and token in _OFFICIALLY_MISSED:
            return ""
        return self._singulars.get(token, token)


def _merged(words: list[str]) -> Iterator[str]:
    at = 0
    while at < len(words):
        pair = _PAIRS.get(" ".join(words[at : at + 2]))
        yield pair or words[at]
        at += 2 if pair else 1
