"""Run by the tests in processes of their own, since Numba reads its target on import."""

import sys

import pytest
import torch
from llvmlite import binding

from volcano_ray.engine.kernels.cpu import target


def compile_for(triple, cpu, *instructions):
    """Compiles the products for another CPU, runs nothing, and looks for its instructions."""
    from volcano_ray.engine.kernels.cpu import attention, launching, linear

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    kernels = []
    linear.compiled = attention.compiled = lambda *a: kernels.append(launching.compiled(*a))
    for dtype, quantize in ((torch.float32, False), (torch.bfloat16, False), (torch.float32, True)):
        linear.PackedLinear(torch.ones(32, 32, dtype=dtype), quantize=quantize)
    attention.Attender(torch.bfloat16, 64, 9, 3)
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, target.FEATURES)
    assembly = ""
    for kernel in set(kernels):
        module = binding.parse_assembly(kernel.compiled.inspect_llvm())
        module.triple, module.data_layout = triple, str(machine.target_data)
        assembly += machine.emit_assembly(module)
    for instruction in instructions:
        assert instruction in assembly, instruction


def run_with_tile(*sizes):
    """LLVM fits any vector to this CPU, so all the indexing runs as it would on another."""
    target.LANES, target.ROWS, target.WIDTH = map(int, sizes)
    target.has = "avx512bf16".__eq__  # and with no AVX2, int8 takes the path of Arm
    from volcano_ray.engine.kernels.cpu import products, vectors

    def add_pairs(builder, left, right, total):
        """What the instruction that this CPU may lack is documented to do."""
        pairs = builder.bitcast(left, right.type), right
        both = builder.fmul(*(vectors.widen(builder, each, "bfloat16") for each in pairs))
        for half in (1, 0):
            lanes = [*range(half, 2 * target.LANES, 2)]
            total = builder.fadd(total, vectors.shuffle(builder, both, lanes))
        return total

    products._PRODUCTS["bfloat16"] = *products._PRODUCTS["bfloat16"][:2], add_pairs
    tests = "tests/engine/test_cpu_kernels.py", "tests/engine/test_attention.py"
    sys.exit(
        pytest.main([*tests, "-q", "-k", "any_size or int8 or (attention and False and 0-1-)"])
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
