"""Choices that follow from the machine: device, dtype, kernels and the size of things."""

import ctypes
import logging
import platform
from dataclasses import replace

import torch

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import Device, Dtype, ModelSettings
from volcano_ray.engine import cuda_faults
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.models.identity import pin
from volcano_ray.models.shape import DecoderShape

GIB = 2**30
_CPU_POOL_BYTES = 2 * GIB
_GPU_WORKING_BYTES = 1.5 * GIB  # a full step's activations, logits and recorded graphs
_GPU_POOL_SHARE = 0.92
_LEAST_POOL_TOKENS = 1024
_MOST_POOL_TOKENS = 2**21
_LONG_PROMPT = 8192

# Also for plain torch on a GPU, whose attention holds masks and scores in memory.
CPU_LIMITS = Limits(
    step_tokens=1024,
    step_tiles=2,
    sequences=256,
    draft_rows=64,
    yielding_tokens=256,
    yielding_every=64,
)
TRITON_LIMITS = Limits(
    step_tokens=4096,
    step_tiles=16,
    sequences=512,
    draft_rows=128,
    yielding_tokens=512,
    plans_ahead=True,
)
VISION_BATCH = {"cpu": 1, "cuda": 16}


def settled(settings: ModelSettings) -> ModelSettings:
    """The settings with every automatic choice filled in."""
    device = choose_device(settings.device)
    return replace(
        pin(settings, has_gpu=device.type == "cuda"),
        device="cuda" if device.type == "cuda" else "cpu",
        dtype=choose_dtype(settings.dtype, device),
    )


def prepare(device: torch.device, threads: int | None) -> None:
    """To be called on the thread that will run the model."""
    if threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        _keep_freed_memory()


def choose_device(asked: Device) -> torch.device:
    if asked == "cpu":
        return torch.device("cpu")
    fault = cuda_faults.device_fault()
    if not fault:
        return torch.device("cuda", torch.cuda.current_device())
    if asked == "cuda":
        raise unusable_gpu(fault)
    if torch.cuda.is_initialized() or cuda_faults.is_gpu_expected():
        logging.getLogger(__name__).warning("Using the CPU, as the GPU cannot be used: %s.", fault)
    return torch.device("cpu")


def unusable_gpu(fault: str) -> InputError:
    return InputError(
        f"the GPU of {platform.node()} cannot be used: {fault}. --device cpu runs without it."
    )


def choose_dtype(asked: Dtype, device: torch.device) -> Dtype:
    """Resolves "auto" to 16 bits only where the hardware has them: emulated, they are slow."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def can_use_triton(device: torch.device, shape: DecoderShape) -> bool:
    if device.type != "cuda":
        return False
    if torch.cuda.get_device_capability(device) < (8, 0):
        lack = "an Ampere or later GPU"
    elif shape.head_size not in (16, 32, 64, 128):
        lack = "another head size"
    else:
        try:
            from triton.runtime import driver

            driver.active.get_current_target()  # builds Triton's C helper on first use
            return True
        except Exception as error:
            lack = f"Triton, a C compiler and Python's headers ({type(error).__name__})"
    logging.getLogger(__name__).warning("Using slower kernels: the fast ones need %s.", lack)
    return False


def can_use_numba(device: torch.device) -> bool:
    """Kernels are for x86 from AVX2 on, and for 64-bit Arm."""
    has = torch.cpu.get_capabilities().get
    return device.type == "cpu" and bool(has("neon") or all(map(has, ("avx2", "fma3", "f16c"))))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0] - _GPU_WORKING_BYTES)
    import psutil

    return psutil.virtual_memory().available


def _keep_freed_memory() -> None:
    """Stops glibc from returning a CPU step's activations to the system, to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # as malloc.h numbers them
        for option, megabytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes * 2**20)


def return_freed_memory() -> None:
    """Gives back what loading used in passing, which `_keep_freed_memory` would hold for ever."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_fits(settings: ModelSettings, parameters: int, shape: DecoderShape, free: int) -> None:
    size = getattr(torch, settings.dtype).itemsize
    needed = (parameters + _LEAST_POOL_TOKENS * shape.kv_values_per_token) * size
    if settings.quantize:
        needed -= shape.layer_parameter_count * (size - 1)
    if needed > free:
        smaller = "" if settings.quantize else "--quantize int8 or "
        raise InputError(
            f"{settings.model} needs {needed / GIB:.1f} GB in {settings.quantize or settings.dtype}"
            f" and {max(free, 0) / GIB:.1f} GB is free. Choose {smaller}a smaller --model, or "
            "fewer --replicas if others hold the memory."
        )


def pool_tokens(
    asked: int | None, shape: DecoderShape, dtype: torch.dtype, device: torch.device
) -> int:
    """How many tokens the KV pool holds. To be called once the weights are loaded."""
    per_token, free = shape.kv_values_per_token * dtype.itemsize, free_bytes(device)
    if asked is not None:
        if not per_token <= asked <= free:
            raise InputError(
                f"--kv-memory must lie between one token ({per_token:,} bytes) and the free "
                f"memory ({free / GIB:.1f} GB)"
            )
        size: float = asked
    elif device.type == "cuda":
        size = free * _GPU_POOL_SHARE
    else:  # room for RVD's three long sequences, and never most of the machine
        size = min(max(_CPU_POOL_BYTES, 3 * min(shape.context, _LONG_PROMPT) * per_token), free / 2)
    return min(int(size) // per_token, _MOST_POOL_TOKENS)
