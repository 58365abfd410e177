"""Hands the driver's embedded images to the workers, as each block comes to need them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from volcano_ray.inputs.spool import is_spooled
from volcano_ray.runtime.nodes import this_node
from volcano_ray.sample import Sample


class Shelf:
    """A handle on an actor beside the driver. Blocks hold only the images' names."""

    def __init__(self, folder: Path) -> None:
        import ray

        options: dict[str, Any] = {"max_restarts": -1, "max_task_retries": -1}
        reader = ray.remote(num_cpus=0, label_selector=this_node(), **options)(_Reader)
        self._reader: Any = reader.remote(folder)

    async def with_contents(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        names = {image for sample in samples for image in sample.images if is_spooled(image)}
        if not names:
            return samples
        contents = await self._reader.read.remote(names)
        return [sample.with_images(lambda each: contents.get(each, each)) for sample in samples]


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, names: set[str]) -> dict[str, bytes]:
        return {name: (self._folder / name).read_bytes() for name in names}
