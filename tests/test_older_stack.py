"""What must also run on our H100, with Python 3.12, older libraries, and no Ray or network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import ROOT
from tests.support.older_stack import numpy_for_interpreter, older_python
from tests.support.processes import python

ABSENT = ("ray", "pydantic", "openai", "pyarrow", "typer", "skimage", "deepspeed")
WATCHER = f"""
import atexit, pathlib, sys

sys.modules.update(dict.fromkeys({ABSENT}))

@atexit.register
def list_files():
    files = (getattr(module, "__dict__", {{}}).get("__file__") for module in sys.modules.values())
    pathlib.Path(__file__).with_name("loaded").write_text("\\n".join(filter(None, files)))
"""


def search_path(*folders):
    return os.pathsep.join(map(str, folders))


def gpu_check(folder, **options):
    arguments = ["benchmarks/gpu_check.py", "--device", "cpu", "--shape", "tiny", "--photos", 2]
    return json.loads(python(*arguments, HF_HUB_OFFLINE="1", HF_HOME=str(folder), **options))


def assert_passed(figures):
    assert [check["passed"] for check in figures["checks"].values()] == [True] * 7
    assert figures["pope-loop"]["questions"] == 36


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """The figures of a run in this environment, and the project's files that it loaded."""
    folder = tmp_path_factory.mktemp("watched")
    (folder / "sitecustomize.py").write_text(WATCHER)
    figures = gpu_check(folder, PYTHONPATH=search_path(folder, ROOT))
    loaded = map(Path, (folder / "loaded").read_text().splitlines())
    ours = (ROOT / "volcano_ray", ROOT / "benchmarks")
    return figures, {file for file in loaded if any(map(file.is_relative_to, ours))}


@pytest.mark.slow
def test_gpu_check_runs_with_no_ray_weights_or_network(watched):
    figures, _ = watched
    assert_passed(figures)
    for workload in ("pope-loop", "open-loop", "snowball"):
        assert set(figures[workload]["peers"]) == {"one-at-a-time", "batched"}


def is_held_to_3_12(file):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--stdin-filename", file]
    said = subprocess.run(command, input="t''", cwd=ROOT, capture_output=True, text=True).stdout
    return "on Python 3.12" in said


@pytest.mark.slow
def test_ruff_holds_every_file_that_gpu_check_loads_to_python_3_12(watched):
    files = watched[1] | {ROOT / "benchmarks/gpu_check.py"}
    assert (
        ROOT / "volcano_ray/models/families/llava.py" in files
    )  # it is imported inside a function
    assert not is_held_to_3_12(ROOT / "volcano_ray/train/run.py")
    assert [file for file in files if not is_held_to_3_12(file)] == []


@pytest.fixture(scope="module")
def older():
    if sys.platform != "linux":
        pytest.skip("Triton is for Linux")
    executable = older_python()
    listed = json.loads(python("-m", "pip", "list", "--format=json", executable=executable))
    assert not {"ray", "pydantic", "openai"} & {each["name"] for each in listed}
    return executable


@pytest.mark.slow
def test_gpu_check_runs_on_the_older_stack(older, tmp_path):
    assert_passed(gpu_check(tmp_path, executable=older, PYTHONPATH=""))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float16", 0.1)])
def test_the_kernels_give_the_cpu_s_logits_in_triton_3_6(older, toy_folder, dtype, tolerance):
    check = ["-m", "tests.support.triton_checks", "interpret", toy_folder, dtype, tolerance]
    path = search_path(numpy_for_interpreter(older), ROOT, ROOT / "benchmarks")
    python(*check, executable=older, TRITON_INTERPRET="1", PYTHONPATH=path)


@pytest.mark.slow
def test_the_kernels_compile_for_sm_90_in_triton_3_6(older, tmp_path):
    check = ["-m", "tests.support.triton_checks", "compile_for", 90]
    python(*check, executable=older, TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
def test_weights_files_are_read_on_the_older_stack(older):
    tests = ["--noconftest", "-p", "no:cacheprovider", "tests/models/test_tensor_files.py"]
    python("-m", "pytest", *tests, executable=older)
