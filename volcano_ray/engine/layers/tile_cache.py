"""The encoder cache: features of recent tiles, so that each goes through the vision tower once."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
from torch import Tensor

from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.models.prompt import Tile

_KEPT_BYTES = 2**29
_USUAL_VALUES = 3 * 512 * 512  # of a tile's pixels. Larger ones go in smaller batches


class TileCache:
    def __init__(
        self, encode: Callable[..., Tensor], like: Tensor, batch: int, most_tiles: int = 64
    ) -> None:
        """Pixels take the device and dtype of `like`."""
        self.encode, self.passes = encode, 0
        self._like, self._batch, self._most_tiles = like, batch, most_tiles
        self._kept: OrderedDict[int, Tensor] = OrderedDict()

    def features(self, tiles: Sequence[Tile]) -> list[Tensor]:
        new = {tile.key: tile for tile in tiles if tile.key not in self._kept}
        for some in self._batches(new.values()):
            pixels = to_device(np.stack([tile.pixels for tile in some]), self._like.device)
            encoded = self.encode(pixels.to(self._like.dtype), *some[0].size)
            self._kept.update(zip((tile.key for tile in some), encoded, strict=True))
        self.passes += len(new)
        found = [self._kept[tile.key] for tile in tiles]
        for tile in tiles:
            self._kept.move_to_end(tile.key)
        while new and len(self._kept) > len(new) and self._is_full():
            self._kept.popitem(last=False)
        return found

    def clear(self) -> None:
        self._kept.clear()

    def _is_full(self) -> bool:
        kept = self._kept.values()
        return len(kept) > self._most_tiles or sum(each.nbytes for each in kept) > _KEPT_BYTES

    def _batches(self, tiles: Iterable[Tile]) -> Iterator[Sequence[Tile]]:
        alike = defaultdict(list)
        for tile in tiles:
            alike[tile.pixels.shape, tile.size].append(tile)
        for some in alike.values():
            fitting = self._batch * _USUAL_VALUES // some[0].pixels.size
            yield from batched(some, max(1, min(self._batch, fitting)))
