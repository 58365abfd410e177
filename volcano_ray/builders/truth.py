"""Whether an object that a description names is in its photo."""

from collections.abc import Collection, Iterable

from volcano_ray.builders.coco import Photo, Statistics
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.methods.claims.vocabulary import PEOPLE, singulars

_RARE = 0.03  # of the photos. A commoner object, a tree say, is often there and not named


class Truth:
    """The annotations decide for their categories, and `verify` for every other object."""

    def __init__(self, statistics: Statistics, synonyms: str, min_support: float) -> None:
        self._statistics, self._min_support = statistics, min_support
        self._categories = {name.lower(): name for name in statistics.categories}
        people = ", ".join(["person", *sorted(PEOPLE)])
        names = (name for name in self._categories if name != "person")
        self._finder = ObjectFinder("\n".join([*names, people, synonyms]), official=False)

    def category(self, name: str) -> str | None:
        """A "fire truck" is a truck, but a "train station" is no train."""
        found, leading = map(self._finder.find, (name, name.rpartition(" ")[0]))
        by_last_word = found[-1:] if found != leading else []
        forms = [*sorted(singulars(name)), *by_last_word]
        return next((self._categories[form] for form in forms if form in self._categories), None)

    def holds(self, absent: Collection[str], name: str, support: float) -> bool:
        """A "toilet bowl" is no bowl, and a "bear" may be a teddy bear: `verify` judges those."""
        if (category := self.category(name)) and category not in absent:
            return True
        present = {w for c, own in self._categories.items() if own not in absent for w in c.split()}
        forms = singulars(name)
        is_exact = " " not in name or not forms.isdisjoint(self._categories)
        if category and is_exact and present.isdisjoint(forms):
            return False
        return support >= self._min_support

    def absent(self, photo: Photo) -> list[str]:
        return self._statistics.absent(photo)

    def unlikely(self, statistics: Statistics, photo: Photo, photos: int) -> list[str]:
        """With no annotations: objects that are rare, and are not named here in other words."""
        most = max(_RARE * photos, 1)
        said = set(self._finder.find(" ".join(photo.captions))) | {"person"}
        return [
            name
            for name in statistics.absent(photo)
            if statistics.photos_with[name] <= most and said.isdisjoint(self._finder.find(name))
        ]

    def missed(self, photo: Photo, said: Iterable[str], least_room: float = 0.05) -> list[str]:
        """Objects that are not `said`, and are large: a speck would teach the model to guess."""
        named = set(map(self.category, said))
        large = {
            name
            for name, (left, top, right, bottom) in photo.boxes
            if (right - left) * (bottom - top) >= least_room
        }
        return [thing for thing in photo.things if thing in large - named]
