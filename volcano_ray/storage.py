"""Local paths and object-storage URLs, through pyarrow's filesystems."""

import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import pyarrow as pa
from pyarrow import fs

from volcano_ray.errors import InputError, VolcanoError


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    scheme, is_url, path = location.partition("://")
    if not is_url:
        return fs.LocalFileSystem(), absolute(location)
    # Locations are printed and saved with a run, and have names added to them.
    if scheme == "s3" and re.match(r"[^/]*:.*@|.*\?\w+=", path):
        raise InputError(
            "an s3:// URL takes no key or options: set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and, for another server, AWS_ENDPOINT_URL"
        )
    try:
        if scheme in ("s3", "gs"):  # a key may hold spaces and signs that a URI cannot
            return _bucket(f"{scheme}://{path.partition('/')[0]}"), path.rstrip("/")
        return fs.FileSystem.from_uri(location)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot open {location}: {error}") from error


@cache  # each asks the service for its region
def _bucket(url: str) -> fs.FileSystem:
    return fs.FileSystem.from_uri(url)[0]


def open_file(location: str) -> pa.NativeFile:
    filesystem, path = resolve(location)
    return filesystem.open_input_file(path)


def read_file(location: str) -> bytes | None:
    if not exists(location):
        return None
    try:
        with open_file(location) as file:
            return file.read()
    except OSError as error:
        raise VolcanoError(f"cannot read {location}: {error}") from error


def write_file(location: str, chunks: Iterable[bytes | pa.Buffer]) -> None:
    """Whole or not at all. Object stores are so already; a local file is renamed into place."""
    filesystem, path = resolve(location)
    folder, is_local = os.path.dirname(path), isinstance(filesystem, fs.LocalFileSystem)
    draft = f"{folder}/.draft-{uuid.uuid4().hex}" if is_local else path
    if not is_local:  # closing a stream, even on Ctrl-C, would commit what it had
        chunks = [b"".join(chunks)]
    try:
        filesystem.create_dir(folder)
        with filesystem.open_output_stream(draft, buffer_size=2**20) as file:
            for chunk in chunks:
                file.write(chunk)
        if is_local:
            os.replace(draft, path)
    except OSError as error:
        raise VolcanoError(f"cannot write {location}: {error}") from error
    finally:
        if is_local:
            with suppress(OSError):
                os.remove(draft)


def exists(location: str) -> bool:
    return _kind(location) != fs.FileType.NotFound


def is_folder(location: str) -> bool:
    return _kind(location) == fs.FileType.Directory


def _kind(location: str) -> fs.FileType:
    filesystem, path = resolve(location)
    try:
        return filesystem.get_file_info(path).type
    except NotADirectoryError:
        return fs.FileType.NotFound
    except OSError as error:
        raise InputError(f"cannot open {location}: {error}") from error


def move_files(local: str, location: str) -> None:
    filesystem, path = resolve(location)
    filesystem.create_dir(path)
    if "://" in location:
        fs.copy_files(local, path, destination_filesystem=filesystem)
    else:
        for name in os.listdir(local):
            os.replace(f"{local}/{name}", f"{path}/{name}")


def entries(folder: str, *, recursive: bool = False) -> list[fs.FileInfo]:
    """Empty if there is no such folder."""
    filesystem, path = resolve(folder)
    try:
        return filesystem.get_file_info(
            fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        )
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error}") from error


def list_files(folder: str, *, recursive: bool = False) -> list[str]:
    """Sorted names relative to `folder`, less hidden files and folders."""
    start, found = len(resolve(folder)[1]), entries(folder, recursive=recursive)
    names = (info.path[start:].lstrip("/") for info in found if info.is_file)
    return sorted(name for name in names if "/." not in f"/{name}")
