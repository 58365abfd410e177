"""Reads the tensors of a weights file one at a time, each with one plain read.

A memory map would fetch them by page faults, which is slow on a network file system.
"""

import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from volcano_ray.core.errors import InputError

Readers = dict[str, Callable[[], Tensor]]

_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of a name and of padding


def open_tensors(path: Path) -> Readers:
    """A reader for each tensor of the file, by name. Each call of one gives a new tensor."""
    with _blaming(path):
        readers = _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    return {name: _blaming(path)(read) for name, read in readers.items()}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both libraries raise their own types on a damaged file
        cause = "it holds more than tensors" if "weights_only" in str(error) else error
        raise InputError(f"cannot read the weights in {path}: {cause}") from error


def _open_safetensors(path: Path) -> Readers:
    file = safe_open(path, "pt", backend="pread")
    return {name: partial(file.get_tensor, name) for name in file.offset_keys()}


def _open_pickle(path: Path) -> Readers:
    """Opens a `torch.save` file. It is mapped only to learn where each tensor lies in it."""
    mapped = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    storages = [tensor.untyped_storage() for tensor in mapped.values()]
    first = min((each.data_ptr() for each in storages if each.nbytes()), default=0)
    start = first - _first_storage(path)
    return {
        name: partial(_read, path, each.data_ptr() - start, each.dtype, each.shape, each.stride())
        for name, each in mapped.items()
    }


def _first_storage(path: Path) -> int:
    """The offset of the first storage's bytes. The file is a zip with an entry for each."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = [e for e in archive.infolist() if Path(e.filename).parent.parts[1:] == ("data",)]
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise ValueError("it was compressed after torch saved it")
        header = file.seek(min((e.header_offset for e in entries if e.file_size), default=0))
        return header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))


def _read(
    path: Path, offset: int, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...]
) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    values = torch.empty(span, dtype=dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise EOFError("it ends too early")
    return values.as_strided(shape, stride)
