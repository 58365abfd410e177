"""WebDataset's tar files, in which neighbouring members with one name are one row."""

import json
import tarfile
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, Self

from volcano_ray.data.photos import is_photo


def webdataset_rows(stream: IO[bytes]) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Each row's offset in the stream, its name and its cells."""
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member, stream=True) as archive:  # type: ignore[call-overload]
        files = (each for each in archive if each.isfile() and _split(each.name)[1])
        for name, members in groupby(files, lambda each: _split(each.name)[0]):
            offset, contents = None, {}
            for member in members:
                offset = member.offset if offset is None else offset
                if (kind := _split(member.name)[1]) in contents:
                    raise ValueError(f"it holds {member.name} twice")
                contents[kind] = archive.extractfile(member).read()
            yield offset or 0, name, _cells(name, contents)


def _split(path: str) -> tuple[str, str]:
    """A member's row name and kind, split at the first dot. A hidden file has no kind."""
    folder, slash, file = path.removeprefix("./").rpartition("/")
    stem, _, kind = file.partition(".")
    return f"{folder}{slash}{stem}", kind.lower() if stem else ""


def _cells(name: str, contents: dict[str, bytes]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    photos = []
    for kind, content in sorted(contents.items()):
        try:
            if is_photo(f"{name}.{kind}"):
                photos.append(content)
            elif kind == "json" and isinstance(fields := json.loads(content), dict):
                cells |= fields
            elif kind in ("txt", "cls", "question", "json") or kind.endswith(".txt"):
                cells[kind.removesuffix(".txt")] = content.decode("utf-8-sig").strip()
            else:
                cells[kind] = content
        except ValueError as error:
            raise ValueError(f"{name}.{kind}: {error}") from error
    given = {column.strip().lower(): column for column in cells}
    if photos:
        if "image" in given:  # its name, or where it came from
            cells["input_image"] = cells.pop(given["image"])
        cells["image"] = photos
    return cells if "id" in given else {"id": name, **cells}


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile would take a damaged or missing header for the end of the archive."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is damaged or cut short ({error})") from error
