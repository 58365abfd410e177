"""All of the GPU path that can be checked with no GPU."""

import sys

import pytest
import torch

from tests.support.data import chat, photo
from tests.support.engines import Recorder, complete, fixed, small_engine
from tests.support.processes import python
from volcano_ray.engine import torch_attention

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@needs_triton
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float16", 0.1)])
def test_the_triton_kernels_give_the_cpu_path_s_logits(toy_folder, dtype, tolerance):
    python(
        "-m",
        "tests.support.triton_checks",
        "interpret",
        toy_folder,
        dtype,
        tolerance,
        TRITON_INTERPRET="1",
    )


@needs_triton
def test_the_triton_kernels_compile_for_sm_90(tmp_path):
    python(
        "-m", "tests.support.triton_checks", "compile_for_hopper", TRITON_CACHE_DIR=str(tmp_path)
    )


def test_the_attention_of_gpus_with_no_triton(toy_folder, monkeypatch):
    def logits():
        requests = [fixed(5, chat(photo(0), "Why? " * n), blend=Recorder()) for n in (1, 4, 30)]
        complete(small_engine(toy_folder, 1000), *requests)
        return [request.blend.steps for request in requests]

    expected = logits()
    monkeypatch.setattr(torch_attention, "in_range", lambda _: False)
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)
