"""The flags that every builder has."""

from collections.abc import Sequence
from dataclasses import dataclass

from volcano_ray.core import storage
from volcano_ray.data.conversations import image_root
from volcano_ray.data.tables import read_rows


@dataclass(frozen=True, kw_only=True)
class Sources:
    data: str
    images: str | None = None
    image_column: str | None = None
    annotations: Sequence[str] = ()
    limit: int | None = None
    pairs: int = 3  # of a present and an absent object, for each photo
    seed: int = 0

    @property
    def image_folder(self) -> str:
        return image_root(self.data, self.images)

    def data_is_annotations(self) -> bool:
        first = next(read_rows(storage.absolute(self.data), ()), None)
        return first is not None and bool(first.cells.keys() & {"annotations", "instances"})
