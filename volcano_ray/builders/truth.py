"""Whether an object that a description names is in its photo."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from volcano_ray.builders.coco import Photo, Statistics
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.methods.claims.vocabulary import PEOPLE, singulars

_RARE = 0.03  # of the photos. A commoner object, a tree say, is often there and not named


class Categories:
    """The annotations' categories, and the other names for them."""

    def __init__(self, names: Iterable[str], synonyms: str) -> None:
        self.by_name = {name.lower(): name for name in names}
        people = ", ".join(["person", *sorted(PEOPLE)])
        others = (name for name in self.by_name if name != "person")
        self._finder = ObjectFinder("\n".join([*others, people, synonyms]), official=False)

    def of(self, name: str) -> str | None:
        """A "fire truck" is a truck, but a "train station" is no train."""
        found, leading = map(self._finder.find, (name, name.rpartition(" ")[0]))
        by_last_word = found[-1:] if found != leading else []
        forms = [*sorted(singulars(name)), *by_last_word]
        return next((self.by_name[form] for form in forms if form in self.by_name), None)

    def unlikely(self, statistics: Statistics, photo: Photo, photos: int) -> list[str]:
        """With no annotations: objects that are rare, and are not named here in other words."""
        most = max(_RARE * photos, 1)
        said = set(self._finder.find(" ".join(photo.captions))) | {"person"}
        return [
            name
            for name in statistics.absent(photo)
            if statistics.photos_with[name] <= most and said.isdisjoint(self._finder.find(name))
        ]


@dataclass(frozen=True)
class Truth:
    """Of one photo. The annotations decide for their categories, and `verify` for the rest."""

    categories: Categories
    photo: Photo
    absent: Sequence[str]
    min_support: float

    def holds(self, name: str, support: float) -> bool:
        """A "toilet bowl" is no bowl, and a "bear" may be a teddy bear: `verify` judges those."""
        if (category := self.categories.of(name)) and category not in self.absent:
            return True
        known, forms = self.categories.by_name, singulars(name)
        present = {w for each, own in known.items() if own not in self.absent for w in each.split()}
        is_exact = " " not in name or not forms.isdisjoint(known)
        if category and is_exact and present.isdisjoint(forms):
            return False
        return support >= self.min_support

    def missed(self, said: Iterable[str], least_room: float = 0.05) -> list[str]:
        """Objects that are not `said`, and are large: a speck would teach the model to guess."""
        named = set(map(self.categories.of, said))
        large = {
            name
            for name, (left, top, right, bottom) in self.photo.boxes
            if (right - left) * (bottom - top) >= least_room
        }
        return [thing for thing in self.photo.things if thing in large - named]
