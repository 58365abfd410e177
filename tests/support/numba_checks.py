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
    target.has = lambda _: False  # so that int8 takes the path of Arm
    tests = "tests/engine/test_cpu_kernels.py", "tests/engine/test_attention.py"
    sys.exit(pytest.main([*tests, "-q", "-k", "linear or (steps_attention and dtype0)"]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
