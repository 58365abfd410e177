"""Whether the rows and the images behind a run's answers are still the same."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from volcano_ray.core import storage
from volcano_ray.core.errors import SampleError
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import locate
from volcano_ray.data.chunks import Chunk, Source
from volcano_ray.runs.index import Index, Span
from volcano_ray.runs.parts import image_stamps

_STAMPS_REMEMBERED = 2**23


class InputChanged(Exception):
    """The input is not the one that a run began with. The message says how."""


def same_chunks(
    source: Source, head: Chunk, digests: Iterator[str], count: int, *, was_all: bool
) -> Iterator[Chunk]:
    """Reads the first `count` rows again, and holds them to their `digests`."""
    later = source.chunks(head.end) if head.end else iter(())
    for chunk in (each for chunks in ([head], later) for each in chunks):
        read = chunk.start.row + len(chunk.samples)
        has_more = was_all and (read > count or (read == count and chunk.end))
        if has_more or (read < count and not chunk.end):
            then, now = count if was_all else f"over {count}", "more" if chunk.end else read
            raise InputChanged(
                f"the input had {then} rows and now has {now} (--limit, or the data)"
            )
        for at, (new, old) in enumerate(zip(chunk.digests, digests, strict=False)):
            if new != old:
                row, id = chunk.start.row + at + 1, chunk.samples[at].id
                raise InputChanged(f"the input differs at row {row} (id {id})")
        yield chunk
        if read >= count:
            return


class ImageCheck:
    """Finds the images, local or in a bucket, that have changed since they were answered."""

    COLUMNS = ("image_digests", "image_stamps")

    def __init__(self, index: Index, roots: Sequence[str]) -> None:
        self._index, self._roots = index, roots
        # A table of a fixed size. A stamp that another has pushed out is only checked again.
        self._checked = np.zeros(min(_STAMPS_REMEMBERED, 16 * index.rows), np.uint64)

    def changes(self, span: Span, answered: pa.Table) -> list[str]:
        offsets = answered["row"].to_numpy() - span.start.row
        paths = self._index.column(span, "paths").take(offsets).combine_chunks()
        files = np.repeat(*np.array(span.files).T)[offsets][paths.value_parent_indices()]
        stamps = pc.list_flatten(answered["image_stamps"]).to_numpy()
        slots = stamps % len(self._checked)
        is_due = ((self._checked[slots] != stamps) | (stamps == 0)) & np.array(
            paths.flatten().is_valid()
        )
        self._checked[slots] = stamps
        due = zip(
            paths.flatten().filter(is_due).to_pylist(),
            files[is_due].tolist(),
            stamps[is_due].tolist(),
            pc.list_flatten(answered["image_digests"]).filter(is_due).to_pylist(),
            strict=True,
        )
        saved = {
            (path, stamp, digest)
            for name, file, stamp, digest in set(due)
            if not storage.is_in_bucket(path := str(locate(name, self._roots[file]))) or stamp
        }
        now = image_stamps({path for path, _, _ in saved})
        # One with no stamp now is gone, behind HTTP, or where only the workers see it.
        touched = {(path, digest) for path, stamp, digest in saved if now[path] not in (0, stamp)}
        with ThreadPoolExecutor() as threads:
            return sorted(filter(None, threads.map(_change, touched)))


def _change(image: tuple[str, str]) -> str | None:
    path, digest = image
    try:
        is_same = load_image(path).digest == digest
    except SampleError as error:
        return str(error)
    return None if is_same else f"the input image {path} has changed"
