"""Reads a ZeRO-3 checkpoint for any number of workers.

Each worker saved an equal slice of every parameter, padded, and laid end to end in a few flat
tensors. DeepSpeed itself loads them only on as many workers, or after converting them on disk.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pyarrow import fs
from torch import Tensor

_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt$")


class Shards:
    """A worker's file is fetched only when a slice of it is needed."""

    def __init__(self, filesystem: fs.FileSystem, checkpoint: str, rank: int, scratch: str) -> None:
        self._filesystem, self._scratch = filesystem, scratch
        found = filesystem.get_file_info(fs.FileSelector(checkpoint, recursive=True))
        self._paths = {(m[2], int(m[1])): f.path for f in found if (m := _FILE.search(f.path))}
        self._opened: dict[tuple[str, int], Any] = {}
        self.run = self._open("model", 0)  # a later rank's may be left from a save that was cut off
        self._workers = self.run["dp_world_size"]
        self.optimiser = self._optimiser(min(rank, self._workers - 1))
        self._places = {}
        for group, shapes in enumerate(self.run["param_shapes"]):
            offset = 0
            for name, shape in shapes.items():
                size = -(-shape.numel() // self._workers)
                self._places[name] = group, offset, size, shape.numel()
                offset += size

    def part(self, name: str, state: str, rank: int, size: int) -> Tensor:
        """The slice of a parameter's `state` that falls to `rank`, when each worker has `size`."""
        group, offset, saved_size, total = self._places[name]
        part, at, end = torch.zeros(size), rank * size, min((rank + 1) * size, total)
        while at < end:
            owner, start = divmod(at, saved_size)
            count, saved = min(end - at, saved_size - start), self._optimiser(owner)
            if state == "master":  # the float32 weights
                flat = saved["fp32_flat_groups"][group]
            else:
                flat = saved["optimizer_state_dict"]["state"][group][state]
            part.narrow(0, at - rank * size, count).copy_(flat.narrow(0, offset + start, count))
            at += count
        return part

    def _optimiser(self, rank: int) -> dict[str, Any]:
        return self._open("optim", rank)["optimizer_state_dict"]

    def _open(self, kind: str, rank: int) -> Any:
        if (kind, rank) not in self._opened:
            path = self._paths[kind, rank]
            if not isinstance(self._filesystem, fs.LocalFileSystem):
                source, path = path, str(Path(self._scratch, f"{kind}-{rank}"))
                fs.copy_files(source, path, source_filesystem=self._filesystem, chunk_size=2**26)
            # The files hold DeepSpeed's own objects.
            self._opened[kind, rank] = torch.load(path, "cpu", weights_only=False, mmap=True)
        return self._opened[kind, rank]


@contextmanager
def open_shards(filesystem: fs.FileSystem, checkpoint: str, rank: int) -> Iterator[Shards]:
    with TemporaryDirectory() as scratch:
        yield Shards(filesystem, checkpoint, rank, scratch)
