"""Run by the tests in processes of their own, since Triton reads its mode on import."""

import asyncio
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from tests.support.data import chat, photo
from tests.support.engines import Recorder, fixed, ids_of, small_engine
from tests.support.kernels import decoder_shape
from volcano_ray.engine import hardware
from volcano_ray.engine.kernels.cuda import graphs, triton_kernels, triton_programs
from volcano_ray.methods.rvd import AdaptiveBlend


def interpret(model, dtype, tolerance, quantize=""):
    """The whole GPU path but for recording graphs, against plain torch, on a poisoned pool."""
    chats = [
        chat(photo(n % 2), "Describe the given image in detail. " * n + "Why?") for n in range(5)
    ]
    asked = [((each,), None) for each in (*chats, chat(None, "Hi"))]
    asked.append(
        ((chat(photo(0), "Hi", "A dog", "Why?"), chats[0], chat(None, "Why?")), AdaptiveBlend(2))
    )

    def run(forced=None):
        engine = small_engine(
            model,
            2000,
            step_tokens=150,
            dtype=dtype,
            plans_ahead=bool(forced),
            quantize=quantize or None,
        )
        with torch.inference_mode():
            engine.core.runner.pool.fill_(torch.nan)
        requests = [
            fixed(4 + index, *contexts, blend=Following(blend, forced and forced[index]))
            for index, (contexts, blend) in enumerate(asked)
        ]

        async def together():
            return await asyncio.gather(*map(engine.generate, requests))

        ids = list(map(ids_of, asyncio.run(together())))
        return engine, ids, torch.stack([step for each in requests for step in each.blend.steps])

    hardware.can_use_numba = lambda _: False
    _, ids, expected = run()
    hardware.can_use_triton = lambda *_: True
    # So that steps take all three paths: split, whole, and with no graph.
    graphs.SIZES, triton_kernels.LARGEST_SPLIT = (2, 6, 16), 6
    engine, _, got = run(ids)
    assert engine.core.runner.replay, "the engine's own check failed"
    torch.testing.assert_close(got, expected, atol=float(tolerance), rtol=0)


class Following(Recorder):
    """Picks given tokens, so that a near-tie cannot part two runs."""

    def __init__(self, blend, forced):
        super().__init__(blend)
        self.forced = forced

    def __call__(self, logits, steps):
        blended, notes = super().__call__(logits, steps)
        if self.forced:
            blended = blended.index_fill(1, torch.tensor([self.forced[len(self.steps) - 1]]), 1e9)
        return blended, notes


_SHAPES = {
    "llama": (
        (torch.bfloat16, 4096, 11008, 32, 32, 128, False),  # LLaVA-1.5 7B
        (torch.float16, 576, 1536, 9, 3, 64, False),  # SmolVLM-256M
        (torch.float32, 4096, 11008, 32, 32, 128, False),
    ),
    "qwen": (
        (torch.bfloat16, 3584, 18944, 28, 4, 128, False),  # Qwen2.5-VL-7B and OneVision
        (torch.bfloat16, 1536, 8960, 12, 2, 128, False),  # Qwen2-VL-2B and InternVL3-2B
        (torch.bfloat16, 2560, 9728, 32, 8, 128, True),  # Qwen3-VL-4B
    ),
}


def compile_for(architecture, family="llama"):
    """Compiles each launch that the kernels really make."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from volcano_ray.engine.kernels.cuda.triton_kernels import (
        OWN,
        SHARED,
        SPLIT,
        Launch,
        TritonKernels,
    )

    types = {
        torch.bfloat16: "*bf16",
        torch.float16: "*fp16",
        torch.float32: "*fp32",
        torch.int32: "*i32",
        torch.int8: "*i8",
    }
    scalars, compiled = {float: "fp32", int: "i32"}, []

    class Compiling:
        def __init__(self, program):
            self.program = program

        def __getitem__(self, _grid):
            return self.compile

        def compile(self, *arguments, num_warps=4, num_stages=3, **constants):
            kinds = [
                types[each.dtype] if torch.is_tensor(each) else scalars[type(each)]
                for each in arguments
            ]
            signature = dict(
                zip(self.program.arg_names, kinds + ["constexpr"] * len(constants), strict=True)
            )
            aligned = {
                (at,): [["tt.divisibility", 16]] for at, kind in enumerate(kinds) if "*" in kind
            }
            source = ASTSource(self.program, signature, constants, aligned)
            options = {"num_warps": num_warps, "num_stages": num_stages}
            kernel = triton.compile(source, GPUTarget("cuda", int(architecture), 32), options)
            # Float32 has no tensor cores to keep its products in, and is there to check answers.
            if dtype != torch.float32:
                assert spilt_bytes(kernel) == 0, (self.program, constants)
            assert kernel.metadata.shared <= 99 * 1024, "the smallest Ampere GPU has 99 KiB"
            compiled.append(kernel)

    for name in ("add_norm", "gate", "rotate_and_store", "attend", "merge", "int8_product"):
        setattr(triton_programs, name, Compiling(getattr(triton_programs, name)))
    for dtype, width, mlp, heads, kv_heads, size, has_norms in _SHAPES[family]:
        shape = replace(decoder_shape(width, mlp, heads, kv_heads), head_size=size)
        kernels, integers = (
            TritonKernels(shape, torch.device("cpu"), quantize=True),
            torch.zeros(1, dtype=torch.int32),
        )
        hidden = torch.zeros(1, width, dtype=dtype)
        kernels.add_norm(hidden, None, hidden)
        kernels.add_norm(hidden, hidden, hidden)
        kernels.gate(torch.zeros(1, 2 * mlp, dtype=dtype))
        for rows in (1, 100):
            kernels.linear(torch.ones(64, mlp, dtype=dtype))(torch.zeros(rows, mlp, dtype=dtype))
        qkv = torch.zeros(1, heads + 2 * kv_heads, shape.head_size, dtype=dtype)
        for tilings in ((*SHARED, *OWN), (SPLIT,)):
            launches = [Launch(integers, tiling) for tiling in tilings]
            attend = kernels.attention_over(integers.expand(1, 3), integers, integers, launches)
            attend(qkv, qkv, qkv if has_norms else None)
    assert len(compiled) == 39
    assert any("wgmma" in kernel.asm["ptx"] for kernel in compiled) == (architecture == "90")


def spilt_bytes(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
