"""Builds an engine from settings."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from volcano_ray.core.settings import ModelSettings
from volcano_ray.engine import hardware
from volcano_ray.engine.core import EngineCore
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.kernels import Kernels, Replay, self_check
from volcano_ray.engine.kernels.torch_kernels import TorchKernels
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.model_runner import ModelRunner
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.models.families import family_of
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.loading.weights import Weights
from volcano_ray.models.shape import DecoderShape


def load_engine(settings: ModelSettings) -> Engine[Family, EngineCore]:
    """`settings` must be pinned, and name its device and dtype."""
    checkpoint = open_checkpoint(settings)
    return build_engine(family_of(checkpoint, settings), checkpoint.read_weights, settings)


def build_engine(
    family: Family,
    read_weights: Callable[[], Weights],
    settings: ModelSettings,
    limits: Limits | None = None,
) -> Engine[Family, EngineCore]:
    """An engine over the given weights. `settings` must name its device and dtype."""
    device = hardware.choose_device(settings.device)
    free = hardware.free_bytes(device)
    hardware.check_fits(settings, family.parameter_count(), family.shape, free)
    weights = read_weights()
    # All torch work is on one thread, loading too: a second OpenMP team would slow the first.
    thread = ThreadPoolExecutor(1, "engine")
    runner = thread.submit(_load, family, weights, settings, device).result()
    has_triton = runner.decoder.kernels.name == "Triton"
    limits = limits or (hardware.TRITON_LIMITS if has_triton else hardware.CPU_LIMITS)
    return Engine(family, EngineCore(family, runner, limits, thread))


@torch.inference_mode()
def _load(
    family: Family, weights: Weights, settings: ModelSettings, device: torch.device
) -> ModelRunner:
    hardware.prepare(device, settings.threads)
    shape, dtype, quantize = family.shape, getattr(torch, settings.dtype), bool(settings.quantize)
    choose = partial(_checked_kernels, shape, device, dtype, quantize)
    with ThreadPoolExecutor(1, "compiler") as beside:
        # Triton's linear layers are torch's, so it can compile while the weights load.
        compiling = beside.submit(choose) if device.type == "cuda" and not quantize else None
        kernels = TorchKernels(shape, device) if compiling else choose()
        vision = family.load_vision(weights, device, dtype)
        decoder = Decoder(shape, weights, kernels, device, dtype)
    decoder.kernels = kernels = compiling.result() if compiling else kernels
    weights.check_all_taken()
    if kernels.name == "Numba":
        from volcano_ray.engine.kernels.cpu import tower

        tower.speed_up(vision.tower, quantize)
    hardware.return_freed_memory()
    capacity = hardware.pool_tokens(settings.kv_bytes, shape, dtype, device)
    runner = ModelRunner(decoder, vision, capacity, hardware.VISION_BATCH[device.type])
    if kernels.can_be_recorded:
        runner.replay = _checked_replay(decoder, runner.pool)
    return runner


def _checked_kernels(
    shape: DecoderShape, device: torch.device, dtype: torch.dtype, quantize: bool
) -> Kernels:
    """The device's fast kernels, if they compile and agree with plain torch. Else plain torch."""
    plain = TorchKernels(shape, device, quantize)
    kernels: Kernels | None = None
    try:
        if hardware.can_use_triton(device, shape):
            from volcano_ray.engine.kernels.cuda.triton_kernels import TritonKernels

            kernels = TritonKernels(shape, device, quantize)
        elif hardware.can_use_numba(device):
            from volcano_ray.engine.kernels.cpu.numba_kernels import NumbaKernels

            kernels = NumbaKernels(shape, dtype, quantize)
        if kernels:
            self_check.check_kernels(kernels, plain, shape, device, dtype)
    except Exception as error:
        logging.getLogger(__name__).warning("Using slower kernels. The fast ones failed: %s", error)
        return plain
    return kernels or plain


def _checked_replay(decoder: Decoder, pool: Tensor) -> Replay | None:
    """Runs a small step in one call: by CUDA graphs, or on a CPU by tapes."""
    try:
        if decoder.kernels.name == "Triton":
            from volcano_ray.engine.kernels.cuda.graphs import StepGraphs

            replay = StepGraphs(decoder, pool).replay
        else:
            from volcano_ray.engine.kernels.cpu.tapes import StepTapes

            replay = StepTapes(decoder, pool).replay
        self_check.check_replay(replay, decoder, pool)
    except Exception as error:  # for want of memory, say
        logging.getLogger(__name__).warning("Replaying no steps. That failed: %s", error)
        return None
    return replay
