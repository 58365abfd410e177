"""Local paths and object-storage URLs, through pyarrow's filesystems."""

from __future__ import annotations

import os

import pyarrow as pa
from pyarrow import fs

from volcano_ray.errors import InputError


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    if "://" not in location:
        return fs.LocalFileSystem(), absolute(location)
    try:
        return fs.FileSystem.from_uri(location)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot open {location}: {error}") from error


def open_file(location: str) -> pa.NativeFile:
    filesystem, path = resolve(location)
    return filesystem.open_input_file(path)


def exists(location: str) -> bool:
    filesystem, path = resolve(location)
    try:
        return filesystem.get_file_info(path).type != fs.FileType.NotFound
    except NotADirectoryError:
        return False


def is_folder(location: str) -> bool:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path).type == fs.FileType.Directory


def list_files(folder: str, *, recursive: bool = False) -> list[str]:
    """Sorted names relative to `folder`, less hidden files and folders."""
    filesystem, path = resolve(folder)
    found = filesystem.get_file_info(fs.FileSelector(path, recursive=recursive))
    names = (info.path[len(path) :].lstrip("/") for info in found if info.is_file)
    return sorted(name for name in names if "/." not in f"/{name}")
