"""Whether an object that a description names is in its photo."""

from collections.abc import Collection, Iterable

from volcano_ray.builders.coco import Photo, Statistics
from volcano_ray.eval.scoring.objects import ObjectFinder
from volcano_ray.methods.claims.vocabulary import PEOPLE, singulars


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
        category = self.category(name)
        return category not in absent if category else support >= self._min_support

    def absent(self, photo: Photo) -> list[str]:
        return self._statistics.absent(photo)

    def missed(self, photo: Photo, said: Iterable[str], least_room: float = 0.05) -> list[str]:
        """Objects that are not `said`, and are large: a speck would teach the model to guess."""
        named = set(map(self.category, said))
        large = {
            name
            for name, (left, top, right, bottom) in photo.boxes
            if (right - left) * (bottom - top) >= least_room
        }
        return [thing for thing in photo.things if thing in large - named]
