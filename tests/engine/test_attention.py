"""Both CPU attentions against a plain softmax in float64, also with very large scores."""

import numpy as np
import pytest
import torch
from transformers import CLIPVisionConfig, CLIPVisionModel

from tests.support.kernels import decoder_shape
from volcano_ray.engine.kernels.cpu import tower
from volcano_ray.engine.kernels.cpu.numba_kernels import NumbaKernels
from volcano_ray.engine.kernels.torch_kernels import TorchKernels
from volcano_ray.engine.scheduling.plan import Plan

PREFIX = 1201
# (new rows, own keys): the first four share a prefix, and it and one block are long enough to cut.
SEQUENCES = [(1, 5), (1, 70), (9, 20), (300, 310), (1, 33), (4, 4)]
TOLERANCES = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 0.03}


def step():
    """A plan over scattered slots, and the slots that each of its rows may see."""
    free = iter(np.random.default_rng(0).permutation(2000).tolist())
    key_slots = [next(free) for _ in range(PREFIX)]
    own, slots, seen = [], [], []
    for index, (rows, keys) in enumerate(SEQUENCES):
        mine = [next(free) for _ in range(keys)]
        own.append((len(slots), rows, len(key_slots), keys))
        before = key_slots[:PREFIX] if index < 4 else []
        seen += [before + mine[: keys - rows + row + 1] for row in range(rows)]
        slots += mine[-rows:]
        key_slots += mine
    shared_rows, zeros = own[4][0], np.zeros(len(slots), np.int32)
    plan = Plan(
        ids=zeros,
        positions=np.zeros((len(slots), 3), np.int32),
        slots=np.array(slots, np.int32),
        image_rows=[],
        key_slots=np.array(key_slots, np.int32),
        shared=np.array([(0, shared_rows, 0, PREFIX)], np.int32),
        own=np.array(own, np.int32),
        shared_rows=shared_rows,
        logit_rows=zeros,
    )
    return plan, seen


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 64), (torch.float32, 22), (torch.bfloat16, 16), (torch.float16, 16)],
)
@pytest.mark.parametrize("kv_heads", [1, 6])
@pytest.mark.parametrize("offset", [0, 1, -1])
def test_a_steps_attention(is_plain, dtype, size, kv_heads, offset):
    torch.manual_seed(0)
    plan, seen = step()
    shape = decoder_shape(6 * size, 16, 6, kv_heads)
    kernels = TorchKernels(shape, torch.device("cpu")) if is_plain else NumbaKernels(shape, dtype)
    qkv = torch.randn(len(seen), 6 + 2 * kv_heads, size).to(dtype)
    cache = torch.full((2000, 2 * kv_heads, size), torch.nan, dtype=dtype)
    cache[plan.key_slots] = torch.randn(len(plan.key_slots), 2 * kv_heads, size).to(dtype)
    # Moves every score by 98 or more, past what exp() can give in either direction.
    qkv[:, :6, 0], qkv[:, 6 : 6 + kv_heads, 0], cache[:, :kv_heads, 0] = 28 * offset, 28, 28

    got = kernels.attention(plan)(qkv.clone(), cache)

    assert torch.equal(cache[plan.slots], qkv[:, 6:])
    expected = []
    for queries, slots in zip(qkv[:, :6].double(), seen, strict=True):
        k, v = cache[slots].double().repeat_interleave(6 // kv_heads, 1).chunk(2, 1)
        weights = (torch.einsum("hd,khd->hk", queries, k) / size**0.5).softmax(-1)
        expected.append(torch.einsum("hk,khd->hd", weights, v).flatten())
    torch.testing.assert_close(got.double(), torch.stack(expected), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ["quick_gelu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("offset", [0, 8])
@torch.no_grad()
def test_a_faster_tower_is_the_same_tower(dtype, activation, offset):
    torch.manual_seed(0)
    sizes = {"hidden_size": 80, "intermediate_size": 96, "num_attention_heads": 5}
    config = CLIPVisionConfig(
        num_hidden_layers=2, image_size=96, patch_size=4, hidden_act=activation, **sizes
    )
    model = CLIPVisionModel(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            parameter += offset
    pixels = torch.randn(2, 3, 96, 96).to(dtype)
    expected = model.to(dtype).double()(pixels.double()).last_hidden_state
    theirs = model.to(dtype)(pixels).last_hidden_state

    tower.speed_up(model)

    assert (model(pixels).last_hidden_state - expected).norm() < 2 * (theirs - expected).norm()
