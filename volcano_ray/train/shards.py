"""A worker's own files of a ZeRO checkpoint."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

_OWNER = re.compile(r"zero_pp_rank_(\d+)_")  # in DeepSpeed's file names


@contextmanager
def local_shard(filesystem: fs.FileSystem, checkpoint: str, rank: int) -> Iterator[str]:
    """A folder from which this rank can restore. Other ranks' files are not downloaded."""
    if isinstance(filesystem, fs.LocalFileSystem):
        yield checkpoint
        return
    found = filesystem.get_file_info(fs.FileSelector(checkpoint, recursive=True))
    with tempfile.TemporaryDirectory() as folder:
        for file in (each for each in found if each.is_file):
            copy = Path(folder, Path(file.path).relative_to(checkpoint))
            copy.parent.mkdir(parents=True, exist_ok=True)
            owner = _OWNER.search(file.base_name)
            if owner and int(owner[1]) != rank:
                copy.touch()  # DeepSpeed does not read it, but checks that it is there
            else:
                fs.copy_files(
                    file.path, str(copy), source_filesystem=filesystem, chunk_size=64 * 2**20
                )
        yield folder
