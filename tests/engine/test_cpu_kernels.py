"""Numba's kernels against float64, for this CPU and for others. Attention has its own file."""

import platform

import pytest
import torch
from torch.nn import functional

from tests.support.data import chat, photo
from tests.support.engines import Recorder, complete, fixed, small_engine
from tests.support.kernels import decoder_shape
from tests.support.processes import python
from volcano_ray.engine.kernels.cpu import launching
from volcano_ray.engine.kernels.cpu.linear import PackedLinear
from volcano_ray.engine.kernels.cpu.numba_kernels import NumbaKernels

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these stand in for other CPUs")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(got, exact):
    return ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-6, 0.02, 1e5])
def test_packing_a_linear_layer_costs_no_precision(saved_as, scale):
    weight = (torch.randn(96, 640) * scale).to(saved_as).float().nan_to_num(posinf=0, neginf=0)
    rows, bias = torch.randn(2, 7, 640), torch.randn(96) * scale
    assert error(PackedLinear(weight, bias)(rows), rows.double() @ weight.double().T + bias) < 1e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize(("width", "depth"), [(64, 32), (51, 77), (400, 2048)])
def test_a_linear_layer_of_any_size(dtype, tolerance, width, depth):
    weight = torch.randn(width, depth).to(dtype)
    layer = PackedLinear(weight)
    for count in (*range(1, 18), 203):
        rows = torch.randn(count, depth).to(dtype)
        assert error(layer(rows), rows.double() @ weight.double().T) < tolerance
    assert layer(rows[:0]).shape == (0, width)


def test_an_int8_linear_layer_neither_overflows_nor_loses_small_inputs_beside_a_huge_one():
    weight = torch.randint(-127, 128, (48, 11008)).float()
    weight[0], weight[1:, ::64], weight[1:, 1] = 127, 127, 0
    weight *= 2.0 ** torch.randint(-2, 3, (48, 172)).repeat_interleave(64, 1)  # int8 holds all this
    rows = torch.randn(9, 11008)
    rows[0], rows[1], rows[2, 1], rows[3], rows[4, 5] = 1, weight[1], 300, 0, torch.nan
    got, exact = PackedLinear(weight, quantize=True)(rows), rows.double() @ weight.double().T
    assert error(got[[0, 1, 5, 8]], exact[[0, 1, 5, 8]]) < 5e-4
    assert error(got[2, 1:], exact[2, 1:]) < 5e-3
    assert not got[3].any()
    assert got[4].isnan().all()


@pytest.mark.parametrize(("width", "mlp_width"), [(64, 96), (22, 35)])
def test_the_norm_and_the_gate(width, mlp_width):
    kernels = NumbaKernels(decoder_shape(width, mlp_width, 1, 1), torch.float32)
    hidden, update, weight = torch.randn(33, width), torch.randn(33, width), torch.randn(width)
    total = hidden + update
    exact = functional.rms_norm(total.double(), [width], weight.double(), 1e-5)
    assert error(kernels.add_norm(hidden, update, weight), exact) < 1e-6
    assert torch.equal(hidden, total)
    both = torch.randn(33, 2 * mlp_width) * torch.logspace(-3, 3, 33)[:, None]
    both[0, 0] = torch.nan
    gate, up = both.double().chunk(2, 1)
    exact = (functional.silu(gate) * up).float()
    torch.testing.assert_close(kernels.gate(both), exact, rtol=2e-6, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("bfloat16", "int8")])
def test_small_steps_are_replayed_with_no_python_and_the_same_logits(
    toy_folder, monkeypatch, dtype, quantize
):
    engine, launched = small_engine(toy_folder, 1000, dtype=dtype, quantize=quantize), []
    call = launching.Kernel.__call__
    monkeypatch.setattr(
        launching.Kernel, "__call__", lambda *a, **k: launched.append(call(*a, **k))
    )

    def run():
        engine.clear_caches()
        launched.clear()
        request = fixed(40, chat(photo(0), "Why?"), blend=Recorder())
        complete(engine, request)
        return torch.stack(request.blend.steps), len(launched)

    replayed, few = run()
    engine.core.runner.replay = None
    eager, many = run()
    torch.testing.assert_close(replayed, eager, atol=1e-4, rtol=0)
    assert 4 * few < many


@pytest.mark.slow
def test_a_later_process_compiles_nothing(tmp_path):
    code = (
        "import torch; from volcano_ray.engine.kernels.cpu.linear import PackedLinear;"
        "print(PackedLinear(torch.ones(32, 32))._product.compiled.cache_hits)"
    )
    hits = [python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)).strip() for _ in range(2)]
    assert hits == ["0", "1"]


def test_kernels_that_fail_give_way_to_torch(toy_folder, toy, monkeypatch, caplog):
    request = fixed(8, chat(photo(0), "Why?"))
    expected = complete(toy.generator, request)
    monkeypatch.setattr(NumbaKernels, "gate", lambda _, both: both.chunk(2, 1)[0])
    assert complete(small_engine(toy_folder, 1000), request) == expected
    (message,) = caplog.messages
    assert "slower kernels. The fast ones failed: the gate" in message


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instructions"),
    [
        ("x86_64", "znver5", "+avx2,+avx512bw,+avx512bf16,+avx512vnni", "vdpbf16ps vpdpwssd zmm"),
        ("x86_64", "skylake-avx512", "+avx2,+avx512bw", "vpmaddwd vcvtph2ps zmm"),
        ("x86_64", "haswell", "+avx2", "vpmaddwd vcvtph2ps vfmadd"),
        ("aarch64", "neoverse-n1", "+neon", "fmla fcvtl smull"),
    ],
)
def test_the_kernels_compile_for_other_cpus(tmp_path, triple, cpu, features, instructions):
    check = ["-m", "tests.support.numba_checks", "compile_for", f"{triple}-linux-gnu", cpu]
    host = cpu if triple == "x86_64" else "haswell"
    chosen = {"NUMBA_CPU_NAME": host, "NUMBA_CPU_FEATURES": features}
    python(*check, *instructions.split(), NUMBA_CACHE_DIR=str(tmp_path), **chosen)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("tile", ["16 8 32", "4 6 16"])
def test_the_tiles_of_other_cpus_give_the_same(tmp_path, tile):
    check = ["-m", "tests.support.numba_checks", "run_with_tile", *tile.split()]
    python(*check, NUMBA_CACHE_DIR=str(tmp_path))
