"""Visual Genome's region descriptions, or GAVIE's copy of them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError
from volcano_ray.data.tables import read_rows


class Region(NamedTuple):
    phrase: str
    x: int
    y: int
    width: int
    height: int


def read_regions(location: str) -> dict[str, list[Region]]:
    """By image id."""
    regions = defaultdict(list)
    for place, cells in read_rows(storage.absolute(location), ()):
        try:
            if "regions" in cells:
                for each in cells["regions"]:
                    box = (each[key] for key in Region._fields[1:])
                    regions[str(each["image_id"])].append(_region(each["phrase"].strip(), box))
            else:
                for image_id, boxes in cells.items():
                    regions[image_id] = [_region(each["caption"], each["bbox"]) for each in boxes]
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise InputError(f"{place} does not hold regions: {error!r}") from error
    return dict(regions)


def _region(phrase: str, box: Iterable[Any]) -> Region:
    return Region(phrase, *(round(float(each)) for each in box))
