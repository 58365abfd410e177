"""Local paths and object-storage URLs, through pyarrow's filesystems."""

import heapq
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO, NamedTuple

import pyarrow as pa
from pyarrow import fs

from volcano_ray.core.errors import InputError, VolcanoError

_NAMES_AT_ONCE = 250_000


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def is_in_bucket(location: object) -> bool:
    return isinstance(location, str) and location.startswith(("s3://", "gs://"))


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


def write_file(
    location: str, chunks: Iterable[bytes | pa.Buffer], *, durable: bool = False
) -> None:
    with writing(location, durable=durable) as file:
        file.writelines(chunks)


@contextmanager
def writing(location: str, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Writes a file whole or not at all. A `durable` one outlasts a power failure."""
    filesystem, path = resolve(location)
    folder, is_local = os.path.dirname(path), isinstance(filesystem, fs.LocalFileSystem)
    # An object store would commit what it had if its stream were closed early, as on Ctrl-C.
    draft = f"{folder if is_local else tempfile.gettempdir()}/.draft-{uuid.uuid4().hex}"
    try:
        if is_local:
            filesystem.create_dir(folder)
        with open(draft, "w+b", buffering=2**20) as file:
            if not is_local:
                os.remove(draft)  # so that a kill leaves nothing
            yield file
            file.seek(0)
            if not is_local:
                fs.copy_files(f"/dev/fd/{file.fileno()}", path, destination_filesystem=filesystem)
            elif durable:
                os.fsync(file)
        if is_local:
            os.replace(draft, path)
    except OSError as error:
        raise VolcanoError(f"cannot write {location}: {error}") from error
    finally:
        with suppress(OSError):
            os.remove(draft)


class Stamp(NamedTuple):
    """What changes when a file does, and can be had without reading it."""

    size: int
    modified: int
    identity: tuple[int, ...] = ()  # of a local file: `cp -p` and `touch` cannot keep these


def stamp(location: str) -> Stamp | None:
    if "://" in location:
        filesystem, path = resolve(location)
        info = filesystem.get_file_info(path)
        return Stamp(info.size, info.mtime_ns) if info.is_file else None
    try:
        found = os.stat(location)
    except (OSError, ValueError):
        return None
    return Stamp(found.st_size, found.st_mtime_ns, (found.st_ctime_ns, found.st_ino))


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
    """Lists a folder. Empty if there is no such folder."""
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


def walk(folder: str) -> Iterator[str]:
    """As `list_files` with `recursive`, in bounded memory and only as far as it is read."""
    last = ""
    while True:
        names = heapq.nsmallest(_NAMES_AT_ONCE, filter(last.__lt__, _children(folder)))
        for last in names:
            if last.endswith("/"):
                yield from (last + name for name in walk(f"{folder}/{last[:-1]}"))
            else:
                yield last
        if len(names) < _NAMES_AT_ONCE:
            return


def _children(folder: str) -> Iterator[str]:
    """Yields a folder's entries. A subfolder's name ends in a slash."""
    if "://" in folder:
        found = ((info.base_name, not info.is_file) for info in entries(folder))
        yield from (name + "/" * is_folder for name, is_folder in found if name[0] != ".")
        return
    try:
        with os.scandir(folder) as listing:
            yield from (e.name + "/" * e.is_dir() for e in listing if e.name[0] != ".")
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error}") from error
