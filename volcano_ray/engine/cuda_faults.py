"""Why torch cannot use a GPU, in words for the user. `torch.cuda.is_available` only says no."""

import os
import re
from pathlib import Path

import torch

_LEAST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # as PCI numbers them


def driver_fault() -> str | None:
    """What keeps CUDA from starting. Takes no memory on any GPU."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install its CUDA build"
    try:
        torch.cuda.init()
    except Exception as error:  # torch has several types for it
        return explain(error)
    return None


def device_fault() -> str | None:
    """What keeps a kernel from running. CUDA starts even on a card for which torch has none."""
    if fault := driver_fault():
        return fault
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        return explain(error)
    return None


def explain(error: Exception) -> str:
    """Rewrites a CUDA error with what to do about it. An unknown one is passed on as it is."""
    said, cuda = str(error).partition("\n")[0].rstrip("."), str(torch.version.cuda)
    build = f"torch {torch.__version__}"
    least = _LEAST_DRIVER.get(cuda.partition(".")[0])
    needs = f"{build} needs " + (f"driver {least} or later" if least else f"one for CUDA {cuda}")
    if old := re.search(r"too old \(found version (\d+)", said):
        major, minor = divmod(int(old[1]) // 10, 100)
        return (
            f"the NVIDIA driver is too old. It supports CUDA {major}.{minor}, and {needs}. "
            f"Update it, or install a torch built for CUDA {major}"
        )
    if "no NVIDIA driver" in said:
        return (
            f"no NVIDIA driver (libcuda.so.1) is found, and {needs}. A container must be given "
            "the GPU, and have the driver's folder on LD_LIBRARY_PATH"
        )
    if "No CUDA GPUs" in said:
        names = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
        limits = "".join(f", with {n}={os.environ[n]!r}" for n in names if n in os.environ)
        return f"the driver shows no device to this process{limits}"
    if "no kernel image" in said:
        major, minor = torch.cuda.get_device_capability()
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name()} (sm_{major}{minor}), "
            f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build that has"
        )
    return said


def is_gpu_expected(root: Path = Path("/")) -> bool:
    """Whether this machine has an NVIDIA GPU, driver or not, that its user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # A container may show a device file and no bus. A machine with no driver has only the bus.
    return any(root.glob("dev/nvidia[0-9]*")) or any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )
