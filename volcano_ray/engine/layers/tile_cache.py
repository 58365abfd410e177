"""The encoder cache: features of recent tiles, so that each goes through the vision tower once."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.models.prompt import Tile

_KEPT_TILES = 64


class TileCache:
    def __init__(self, encode: Callable[[Tensor], Tensor], like: Tensor, batch: int) -> None:
        """Pixels take the device and dtype of `like`."""
        self.encode, self.passes = encode, 0
        self._like, self._batch = like, batch
        self._kept: OrderedDict[int, Tensor] = OrderedDict()

    def features(self, tiles: Sequence[Tile]) -> list[Tensor]:
        new = list({tile.key: tile for tile in tiles if tile.key not in self._kept}.values())
        for start in range(0, len(new), self._batch):
            some = new[start : start + self._batch]
            pixels = to_device(np.stack([tile.pixels for tile in some]), self._like.device)
            encoded = self.encode(pixels.to(self._like.dtype))
            self._kept.update(zip((tile.key for tile in some), encoded, strict=True))
        self.passes += len(new)
        found = [self._kept[tile.key] for tile in tiles]
        for tile in tiles:
            self._kept.move_to_end(tile.key)
        while len(self._kept) > _KEPT_TILES:
            self._kept.popitem(last=False)
        return found

    def clear(self) -> None:
        self._kept.clear()
