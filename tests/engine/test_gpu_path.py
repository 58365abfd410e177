"""All of the GPU path that can be checked with no GPU."""

import sys
from unittest.mock import Mock

import pytest
import torch

from tests.support.data import chat, photo
from tests.support.engines import Recorder, complete, fixed, small_engine
from tests.support.kernels import PeakMemory, decoder_shape
from tests.support.processes import python
from volcano_ray.core.chat import Sampling
from volcano_ray.engine import hardware
from volcano_ray.engine.kernels import torch_kernels
from volcano_ray.engine.kernels.self_check import _plan
from volcano_ray.engine.kernels.torch_kernels import TorchKernels
from volcano_ray.engine.layers import sampler
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.scheduling.sequence import Rank, SequenceGroup
from volcano_ray.methods.anchor import mix
from volcano_ray.methods.rvd import AdaptiveBlend, FixedBlend
from volcano_ray.models.prompt import Prompt

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "tolerance", "quantize"),
    [
        ("float32", 2e-4, ""),
        pytest.param("float16", 0.1, "", marks=pytest.mark.slow),
        pytest.param("float32", 2e-4, "int8", marks=pytest.mark.slow),
    ],
)
def test_the_triton_kernels_give_plain_torch_s_logits(toy_folder, dtype, tolerance, quantize):
    python(
        "-m",
        "tests.support.triton_checks",
        "interpret",
        toy_folder,
        dtype,
        tolerance,
        quantize,
        TRITON_INTERPRET="1",
    )


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_the_triton_kernels_compile_and_fit(tmp_path, architecture):
    check = ["-m", "tests.support.triton_checks", "compile_for", architecture]
    python(*check, TRITON_CACHE_DIR=str(tmp_path))


@needs_triton
@pytest.mark.slow
def test_the_triton_kernels_give_plain_torch_s_logits_for_qwen3(family_folder):
    check = ["-m", "tests.support.triton_checks", "interpret", family_folder("qwen3")]
    python(*check, "float32", 2e-4, TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.slow
def test_the_triton_kernels_compile_for_qwen_s_shapes(tmp_path):
    check = ["-m", "tests.support.triton_checks", "compile_for", 90, "qwen"]
    python(*check, TRITON_CACHE_DIR=str(tmp_path))


@needs_triton
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("a crash", "slower kernels. The fast ones failed: division by zero"),
        (
            "a wrong gate",
            "slower kernels. The fast ones failed: the gate has a relative error of 0.01",
        ),
        ("NaN", "slower kernels. The fast ones failed: attention over"),
        ("a graph that ignores its input", "no steps. That failed: a step of 2 tokens"),
        ("no memory for graphs", "no steps. That failed: division by zero"),
    ],
)
def test_a_faulty_fast_path_is_named_once_and_left_out(
    toy_folder, toy, monkeypatch, caplog, fault, warning
):
    from volcano_ray.engine.kernels.cuda import graphs, triton_kernels

    class Kernels(TorchKernels):
        name, can_be_recorded = "Triton", True

        def gate(self, gate_and_up):
            factor = 1 / 0 if fault == "a crash" else 1.01 if fault == "a wrong gate" else 1
            return super().gate(gate_and_up) * factor

        def attention(self, plan):
            attend = super().attention(plan)
            return lambda *both: attend(*both) * (torch.nan if fault == "NaN" else 1)

    class Graphs:
        def __init__(self, *_):
            self.replay = 1 / 0 if "memory" in fault else lambda _, hidden: torch.ones_like(hidden)

    monkeypatch.setattr(hardware, "can_use_triton", lambda *_: True)
    monkeypatch.setattr(triton_kernels, "TritonKernels", Kernels)
    monkeypatch.setattr(graphs, "StepGraphs", Graphs)
    request = fixed(8, chat(photo(0), "Why?"))
    assert complete(small_engine(toy_folder, 1000), request) == complete(toy.generator, request)
    (message,) = caplog.messages
    assert warning in message


def test_sampling_tokens_never_waits_for_the_device(monkeypatch):
    """A tensor on the meta device raises when it is read, or mixed with one on the CPU."""
    monkeypatch.setattr(sampler, "to_device", lambda values, to: torch.tensor(values, device=to))
    monkeypatch.setattr(sampler, "to_list_later", lambda tensor: torch.zeros(tensor.shape).tolist)

    def group(contexts=1, blend=None, scored=(), **sampling):
        prompts, rank = [Prompt((1,))] * contexts, Rank(0, 0, 0)
        return SequenceGroup(prompts, Sampling(max_new_tokens=1, **sampling), blend, rank, scored)

    groups = [
        group(),
        group(temperature=1.0, top_p=0.9),
        group(logprobs=3),
        group(scored=(4, 5), logprobs=0),
    ]
    groups += [group(3, AdaptiveBlend(2)), group(2, FixedBlend(0.5)), group(3, mix)]
    ids, read = sampler.sample_tokens(torch.empty(12, 100, device="meta"), groups)
    assert ids.is_meta
    assert [len(token.alternatives) for token in read()] == [0, 0, 3, 2, 0, 0, 0]


def test_the_attention_of_gpus_with_no_triton(toy_folder, monkeypatch):
    def logits():
        requests = [fixed(5, chat(photo(0), "Why? " * n), blend=Recorder()) for n in (1, 4, 30)]
        complete(small_engine(toy_folder, 1000), *requests)
        return [request.blend.steps for request in requests]

    expected = logits()
    monkeypatch.setattr(hardware, "can_use_numba", lambda _: False)
    monkeypatch.setattr(torch_kernels, "_VALUES_AT_ONCE", 100_000)
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantize", [False, True])
def test_the_7b_shape_runs_on_another_device_and_int8_fits_16_gb(quantize):
    """Meta tensors have sizes and types alone, and refuse to mix with the CPU's."""
    meta, half = torch.device("meta"), torch.float16
    shape = decoder_shape(4096, 11008, 32, 32, layers=32, vocabulary=32064)
    weights = Mock(take=lambda _, *size: torch.empty(size, dtype=half, device=meta))
    with pytest.MonkeyPatch.context() as patch, PeakMemory() as memory:
        patch.setattr(
            torch_kernels, "to_device", lambda values, device: torch.tensor(values, device=device)
        )
        decoder = Decoder(shape, weights, TorchKernels(shape, meta, quantize), meta, half)
        pool, plan = decoder.new_pool(8000), _plan(600, *[100] * 4, *[1] * 24)
        hidden = torch.empty(len(plan.ids), shape.width, dtype=half, device=meta)
        states = decoder.forward(hidden, pool, decoder.kernels.attention(plan))
    assert (states.shape, states.dtype) == (hidden.shape, half)
    tower, context = 0.7e9, 0.5e9
    assert (memory.peak + tower + context < 15 * 2**30) == quantize
