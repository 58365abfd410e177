"""The flags that every builder has."""

from collections.abc import Sequence
from dataclasses import dataclass

from volcano_ray.builders.coco import is_object_map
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
    quizzed: int | None = None  # photos that get such questions
    seed: int = 0

    @property
    def image_folder(self) -> str:
        return image_root(self.data, self.images)

    def data_is_annotations(self) -> bool:
        first = next(read_rows(storage.absolute(self.data), ()), None)
        cells = first.cells if first else {}
        return bool(cells.keys() & {"annotations", "instances"}) or is_object_map(cells)
