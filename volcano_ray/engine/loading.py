"""Builds an engine from settings."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from volcano_ray.core.settings import ModelSettings
from volcano_ray.engine import hardware
from volcano_ray.engine.engine import Engine
from volcano_ray.engine.kernels import self_check
from volcano_ray.engine.kernels.cpu.torch_kernels import TorchKernels
from volcano_ray.engine.layers import tower
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.model_runner import ModelRunner
from volcano_ray.engine.scheduling.scheduler import Limits
from volcano_ray.models.families import family_of
from volcano_ray.models.families.base import Family
from volcano_ray.models.loading.checkpoint import open_checkpoint
from volcano_ray.models.loading.identity import pin
from volcano_ray.models.loading.weights import Weights


def load_engine(settings: ModelSettings) -> tuple[Engine, ModelSettings]:
    """Loads a model. Also gives the settings with every automatic choice filled in."""
    device = hardware.choose_device(settings.device)
    settings = replace(
        pin(settings, has_gpu=device.type == "cuda"),
        device="cuda" if device.type == "cuda" else "cpu",
        dtype=hardware.choose_dtype(settings.dtype, device),
    )
    checkpoint = open_checkpoint(settings)
    return build_engine(
        family_of(checkpoint, settings), checkpoint.read_weights, settings
    ), settings


def build_engine(
    family: Family,
    read_weights: Callable[[], Weights],
    settings: ModelSettings,
    limits: Limits | None = None,
) -> Engine:
    """An engine over the given weights. `settings` must name its device and dtype."""
    device, dtype = hardware.choose_device(settings.device), getattr(torch, settings.dtype)
    use_triton = hardware.can_use_triton(device, family.shape)
    free = hardware.free_bytes(device)
    hardware.check_fits(str(settings.model), family.parameter_count(), family.shape, dtype, free)
    weights = read_weights()
    # All torch work is on one thread, loading too: a second OpenMP team would slow the first.
    thread = ThreadPoolExecutor(1, "engine")
    runner = thread.submit(_load, family, weights, settings, device, use_triton).result()
    in_torch = isinstance(runner.decoder.kernels, TorchKernels)
    limits = limits or (hardware.TORCH_LIMITS if in_torch else hardware.TRITON_LIMITS)
    return Engine(family, runner, limits, thread)


@torch.inference_mode()
def _load(
    family: Family,
    weights: Weights,
    settings: ModelSettings,
    device: torch.device,
    use_triton: bool,
) -> ModelRunner:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    shape, dtype, triton = family.shape, getattr(torch, settings.dtype), None
    with ThreadPoolExecutor(1, "compiler") as beside:  # so that nobody waits for it after the load
        if use_triton:
            from volcano_ray.engine.kernels.cuda.triton_kernels import TritonKernels

            triton = TritonKernels(shape, device)
            checking = beside.submit(self_check.check_kernels, triton, shape, device, dtype)
        vision = family.load_vision(weights, device, dtype)
        tower.speed_up(vision.vision)
        decoder = Decoder(
            shape, weights, triton or TorchKernels(shape, device, dtype), device, dtype
        )
    if triton and (failure := checking.exception()):
        logging.getLogger(__name__).warning("Using slower kernels. Triton failed: %s", failure)
        triton, decoder.kernels = None, TorchKernels(shape, device, dtype)
    weights.check_all_taken()
    if device.type == "cpu":
        hardware.keep_freed_memory()
    capacity = hardware.pool_tokens(settings.kv_bytes, shape, dtype, device)
    runner = ModelRunner(decoder, vision, capacity, hardware.VISION_BATCH[device.type])
    if triton:
        from volcano_ray.engine.kernels.cuda.graphs import StepGraphs

        try:
            replay = StepGraphs(decoder, triton, runner.pool).replay
            self_check.check_graphs(replay, decoder, runner.pool)
            runner.replay = replay
        except Exception as error:  # for want of memory, say
            logging.getLogger(__name__).warning("Using no CUDA graphs. They failed: %s", error)
    return runner
