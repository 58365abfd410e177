"""A GPU that torch cannot use. A stand-in for the driver draws torch's own errors."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.support import training
from tests.support.cluster import free_port, ray_head
from tests.support.data import photo
from tests.support.processes import python
from volcano_ray import InputError, Replica
from volcano_ray.engine import cuda_faults, hardware

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda or torch.cuda.is_available(),
    reason="needs torch's CUDA build, and no GPU",
)
TOO_OLD = f"too old. It supports CUDA 12.4, and torch {torch.__version__} needs driver 580 or later"


def driver(folder, cuda_version):
    """Gives the variables under which a process finds it."""
    source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda_version}; return 0; }}"
    source += "int cuInit(unsigned flags) { return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(("version", "reason"), [(12040, TOO_OLD), (0, "no NVIDIA driver (")])
def test_an_old_or_missing_driver_is_named(tmp_path, version, reason):
    script = "from volcano_ray.engine.cuda_faults import device_fault; print(device_fault())"
    assert reason in python("-c", script, **driver(tmp_path, version))


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


def test_a_cpu_build_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match="built without CUDA"):
        hardware.choose_device("cuda")


def test_a_hidden_device_is_named_with_what_hides_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", failing("No CUDA GPUs are available"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(InputError, match=r"shows no device.*CUDA_VISIBLE_DEVICES='3'"):
        hardware.choose_device("cuda")


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("no kernel image is available for execution on the device", r"V100 \(sm_70\).*sm_75"),
        ("CUDA-capable device(s) is/are busy or unavailable", r"busy or unavailable\. --device"),
    ],
)
def test_a_card_that_runs_no_kernel_is_named(monkeypatch, said, reason):
    card = {"init": None, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, value in (card | {"get_arch_list": ["sm_75"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch, "ones", failing(f"CUDA error: {said}\nFor debugging, ..."))
    with pytest.raises(InputError, match=reason):
        hardware.choose_device("cuda")


def on_the_bus(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": kind}


@pytest.mark.parametrize(
    ("files", "visible", "warnings"),
    [
        ({"dev/nvidia3": ""}, "0", 1),
        (on_the_bus("0x10de", "0x030200"), "0", 1),
        ({"dev/nvidia0": ""}, "", 0),
        (on_the_bus("0x8086", "0x030000"), "0", 0),  # Intel's graphics
        (on_the_bus("0x10de", "0x060400"), "0", 0),  # a bridge
    ],
)
def test_auto_says_why_it_passes_over_a_gpu(
    toy_folder, tmp_path, monkeypatch, caplog, files, visible, warnings
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    here = partial(cuda_faults.is_gpu_expected, tmp_path)
    monkeypatch.setattr(cuda_faults, "is_gpu_expected", here)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Replica(toy_folder).settings.device == "cpu"
    warning = f"Using the CPU, as the GPU cannot be used: {cuda_faults.device_fault()}."
    assert caplog.messages == [warning] * warnings


@pytest.fixture(scope="module")
def old_node(tmp_path_factory):
    variables = driver(tmp_path_factory.mktemp("driver"), 12040)
    with ray_head("--num-cpus=2", "--num-gpus=1", **variables) as head:
        yield head


@pytest.mark.slow
@pytest.mark.parametrize("job", ["run", "serve", "train"])
def test_a_job_that_was_given_the_gpu_stops_with_the_reason(old_node, toy_folder, tmp_path, job):
    (tmp_path / "photo.png").write_bytes(photo(0).data)
    records = training.write_records(tmp_path, training.conversations(1, 1))
    flags = {
        "run": [tmp_path, "--question", "Why?", "--out", tmp_path / "out"],
        "serve": ["--port", free_port()],
        "train": ["--data", records, "--out", tmp_path / "out"],
    }
    said = old_node.call("volcano-ray", job, *flags[job], "--model", toy_folder, status=2)[1]
    assert TOO_OLD in " ".join(said.split())
    assert "Traceback" not in said
