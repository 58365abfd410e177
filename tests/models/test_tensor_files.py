"""Reading weights files, against what torch and safetensors were given to save."""

import os
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from volcano_ray.core.errors import InputError
from volcano_ray.models.loading.tensor_files import open_tensors

SAVERS = {"model.safetensors": save_file, "pytorch_model.bin": torch.save}
each_format = pytest.mark.parametrize("name", SAVERS)


def saved(folder, name, tensors):
    SAVERS[name](tensors, folder / name)
    return folder / name


def read_all(path):
    return {name: read() for name, read in open_tensors(path).items()}


def assorted():
    types = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
    tensors = {"empty": torch.empty(0, 4), "scalar": torch.tensor(2.5)}
    return tensors | {str(dtype): (9 * torch.randn(7, 5)).to(dtype) for dtype in types}


@each_format
def test_every_type_comes_back_exactly(tmp_path, name):
    tensors = assorted()
    torch.testing.assert_close(read_all(saved(tmp_path, name, tensors)), tensors, rtol=0, atol=0)


def test_a_pickle_s_views_of_one_storage_come_back(tmp_path):
    whole = torch.randn(6, 8)
    tensors = {"part": whole[2:5, 1::3], "turned": whole.T, "tied": whole, "again": whole}
    tensors["parameter"] = torch.nn.Parameter(torch.randn(3))
    torch.testing.assert_close(read_all(saved(tmp_path, "pytorch_model.bin", tensors)), tensors)


def test_a_pickle_that_was_zipped_again_is_read_unless_compressed(tmp_path):
    tensors = assorted()

    def zipped(how):
        path = tmp_path / f"{how}.bin"
        source = zipfile.ZipFile(saved(tmp_path, "pytorch_model.bin", tensors))
        with source, zipfile.ZipFile(path, "w", how) as copy:
            for entry in reversed(source.namelist()):
                copy.writestr(entry, source.read(entry))
        return path

    torch.testing.assert_close(read_all(zipped(zipfile.ZIP_STORED)), tensors)
    with pytest.raises(InputError, match="compressed"):
        read_all(zipped(zipfile.ZIP_DEFLATED))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
@each_format
def test_a_tensor_is_read_alone_in_a_few_calls_and_nothing_stays_mapped(tmp_path, name):
    path = saved(tmp_path, name, {key: torch.ones(2**22) for key in "abcd"})
    counters, size = psutil.Process().io_counters, 4 * 2**22
    read_all(path)  # so that no import is counted
    start = counters()
    readers = open_tensors(path)
    opened = counters()
    tensor = readers["c"]()
    end = counters()
    assert opened.read_chars - start.read_chars < size / 4
    assert size <= end.read_chars - opened.read_chars < 1.1 * size
    assert end.read_count - opened.read_count < 16
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert tensor.sum() == 2**22


@each_format
def test_a_file_that_is_cut_short_is_named_before_or_after_it_is_opened(tmp_path, name):
    path = saved(tmp_path, name, {"a": torch.ones(2**16)})
    readers = open_tensors(path)
    os.truncate(path, 2**16)
    for attempt in (readers["a"], lambda: open_tensors(path)):
        with pytest.raises(InputError, match=f"cannot read the weights in .*{name}"):
            attempt()
