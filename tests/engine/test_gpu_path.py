"""All of the GPU path that can be checked with no GPU."""

import sys

import pytest
import torch

from tests.support.data import chat, photo
from tests.support.engines import Recorder, complete, fixed, small_engine
from tests.support.processes import python
from volcano_ray.core.chat import Sampling
from volcano_ray.engine import hardware
from volcano_ray.engine.kernels.cpu import attention as torch_attention
from volcano_ray.engine.kernels.cpu.torch_kernels import TorchKernels
from volcano_ray.engine.layers import sampler
from volcano_ray.engine.scheduling.sequence import Rank, SequenceGroup
from volcano_ray.methods.anchor import mix
from volcano_ray.methods.rvd import AdaptiveBlend, FixedBlend
from volcano_ray.models.prompt import Prompt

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
@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 86, 89, 100, 120))]
)
def test_the_triton_kernels_compile_and_fit(tmp_path, architecture):
    check = ["-m", "tests.support.triton_checks", "compile_for", architecture]
    python(*check, TRITON_CACHE_DIR=str(tmp_path))


@needs_triton
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("a crash", "slower kernels. Triton failed: division by zero"),
        ("a wrong gate", "slower kernels. Triton failed: the gate has a relative error of 0.01"),
        ("NaN", "slower kernels. Triton failed: attention over"),
        ("a graph that ignores its input", "no CUDA graphs. They failed: a step of 16 tokens"),
        ("no memory for graphs", "no CUDA graphs. They failed: division by zero"),
    ],
)
def test_a_faulty_fast_path_is_named_once_and_left_out(
    toy_folder, toy, monkeypatch, caplog, fault, warning
):
    from volcano_ray.engine.kernels.cuda import graphs, triton_kernels

    class Kernels(TorchKernels):
        def __init__(self, shape, device):
            super().__init__(shape, device, torch.float32)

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

    expected, refused = logits(), []
    monkeypatch.setattr(torch_attention, "in_range", refused.append)  # which gives None
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)
    assert refused
