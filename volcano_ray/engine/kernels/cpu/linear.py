"""A linear layer: its weight is packed into panels once, and its rows into tiles at each call."""

from typing import Any

import torch
from numba import types
from torch import Tensor
from torch.nn import functional

from volcano_ray.engine.kernels import huge_pages
from volcano_ray.engine.kernels.cpu.launching import arguments, compiled, empty
from volcano_ray.engine.kernels.cpu.products import STEP, multiply
from volcano_ray.engine.kernels.cpu.rowwise import LOG2_E
from volcano_ray.engine.kernels.cpu.target import ROWS, WIDTH, has
from volcano_ray.engine.kernels.cpu.vectors import (
    Pointer,
    exp2,
    lanes,
    largest_of,
    maximum,
    scratch,
    total_of,
    view,
    zeros,
)
from volcano_ray.engine.layers.quantization import GROUP, to_int8

_PAIRS = {torch.bfloat16: torch.int32, torch.int8: torch.int16}
_CACHED_BYTES = 2**17  # of a task's rows, which every panel reads again
_LEAST_TILES = 4  # of rows in a task, so that a panel is worth its reading
_TASKS_PER_THREAD = 8  # so that a thread which loses its core holds up little
_ROUNDING = 2**-24  # float32's own, relative. In 16 bits, only a few tiny weights change
_LARGEST_INT16 = 2**15 - 1  # a GROUP of its products with int8 cannot leave 32 bits


class PackedLinear:
    """With `activation` (a, b), its result x becomes x * sigmoid(a * x + b * x ** 3).

    To `quantize` is to keep the weight in 8 bits and to round the rows to 16. In 8 bits, a language
    model's few huge activations would leave nothing of the others.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        quantize: bool = False,
        activation: tuple[float, float] = (0, 0),
        out_dtype: torch.dtype | None = None,
    ) -> None:
        dtype, self._out_dtype = weight.dtype, out_dtype or weight.dtype
        self._unpadded = weight.shape
        self._width, self._depth = (-(-size // WIDTH) * WIDTH for size in weight.shape)
        self._bias = torch.zeros(self._width, dtype=torch.float32)
        self._bias[: len(weight)] = 0 if bias is None else bias
        self._left, self._group, scales = (
            torch.float32,
            self._depth,
            self._bias.new_ones(len(weight), 1),
        )
        if quantize:
            self._left, self._group, (weight, scales) = torch.int16, GROUP, to_int8(weight)
        elif dtype == torch.bfloat16 and has("avx512bf16"):
            self._left = dtype
        else:
            weight = _halved_if_exact(weight.float())
        self._panels = _panels(weight, self._width, self._depth)
        scales = functional.pad(scales, (0, 0, 0, self._width - len(weight)))
        self._scales = scales.view(self._width // WIDTH, WIDTH, -1).mT.contiguous()
        self._activation = [-LOG2_E * each for each in activation]
        self._most_tiles = max(
            _LEAST_TILES, _CACHED_BYTES // (ROWS * self._depth * self._left.itemsize)
        )
        tiles, floats = Pointer(self._left, STEP), Pointer("float32")
        number, real = types.int64, types.float64
        self._tile = compiled(_tile, Pointer(dtype, STEP), tiles, floats, number, number)
        weights = Pointer(weight.dtype, 4 // self._left.itemsize)  # singly, or in pairs
        pointers = tiles, weights, Pointer(self._out_dtype, WIDTH), *[floats] * 3
        self._product = compiled(_product, *pointers, *[number] * 6, real, real)

    def __call__(self, rows: Tensor) -> Tensor:
        width, depth = self._unpadded
        if depth < self._depth:
            rows = functional.pad(rows, (0, self._depth - depth))
        rows, count = rows.contiguous(), rows.numel() // self._depth
        tiles, scales = -(-count // ROWS), empty(count, dtype=torch.float32)
        left = empty(tiles, ROWS * self._depth, dtype=self._left)
        pointers = rows.data_ptr(), left.data_ptr(), scales.data_ptr()
        self._tile(count, *pointers, self._depth, self._left == torch.int16, least=2 * ROWS)
        out = empty(*rows.shape[:-1], self._width, dtype=self._out_dtype)
        row_parts = -(-tiles // self._most_tiles) or 1
        tasks = torch.get_num_threads() * min(tiles, _TASKS_PER_THREAD)
        column_parts = min(-(-tasks // row_parts), self._width // WIDTH)
        self._product(
            row_parts * column_parts,
            *[
                each.data_ptr()
                for each in (left, self._panels, out, scales, self._scales, self._bias)
            ],
            *(count, self._depth, self._width, self._group),
            *(row_parts, column_parts, *self._activation),
        )
        return out if width == self._width else out[..., :width].contiguous()


def _halved_if_exact(weight: Tensor) -> Tensor:
    """A checkpoint saved in 16 bits is read in 16 bits. Inputs, products and sums stay float32."""
    halved = weight.half()
    is_exact = halved.float().sub_(weight).norm() <= _ROUNDING * weight.norm()
    return halved if is_exact else weight


def _panels(weight: Tensor, width: int, depth: int) -> Tensor:
    """[turns of a step, width / WIDTH, depth / STEP, WIDTH], in pairs for bfloat16 and int8.

    So a panel is read as several streams, which the CPU fetches faster than one.
    """
    padded = functional.pad(weight, (0, depth - weight.shape[1], 0, width - len(weight)))
    units = padded.view(_PAIRS.get(weight.dtype, weight.dtype))
    turned = units.view(width // WIDTH, WIDTH, depth // STEP, -1).permute(3, 0, 2, 1)
    return huge_pages.empty(turned.shape, turned.dtype).copy_(turned)


def _tile(first: int, last: int, frame: Any) -> None:
    """Writes rows as [tiles, depth / STEP, ROWS, STEP]. For int16, each is scaled to fill it."""
    rows, out, scales, depth, is_scaled = arguments(frame)
    for row in range(first, last):
        source, scale = rows + row * depth, 1.0
        if is_scaled:
            wide = view(source, WIDTH)
            peaks = not_finite = zeros(wide)  # int16 has no NaN, so the scale carries it
            for at in range(0, depth, WIDTH):
                peaks = maximum(peaks, maximum(wide[at], 0 - wide[at]))
                not_finite += wide[at] * 0
            scale = largest_of(peaks) / _LARGEST_INT16 + 1e-30 + total_of(not_finite)
        scales[row] = scale
        tile = out + ((row - row % ROWS) * depth + row % ROWS * STEP)
        for at in range(0, depth, STEP):
            tile[at * ROWS] = source[at] * (1 / scale)


def _product(_: int, __: int, frame: Any) -> None:
    """A task is a part of the tiles times a part of the panels."""
    given = arguments(frame)
    left, weights, out, row_scales, scales, bias, rows, depth, width, group = given[:10]
    row_parts, parts, linear, cubic = given[10:]
    sums, unit, groups = scratch(out, ROWS), lanes(weights), (depth + group - 1) // group
    tiles, panels = (rows + ROWS - 1) // ROWS, width // WIDTH
    across, down = (unit, STEP * ROWS, STEP), (width * depth // STEP * unit, WIDTH * unit)
    for task in frame:
        row_part, part = task // parts, task % parts
        first, last = tiles * row_part // row_parts, tiles * (row_part + 1) // row_parts
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            column = panel * WIDTH
            for row in range(first * ROWS, last * ROWS, ROWS):
                count = min(ROWS, rows - row)
                for at in range(ROWS):
                    sums[at * WIDTH] = 0
                for index in range(groups):
                    start = index * group
                    tile = left + (row * depth + start * ROWS)
                    right = weights + (panel * depth + start) * (WIDTH * unit // STEP)
                    own = scales + (panel * groups + index) * WIDTH
                    multiply(sums, tile, across, right, down, count, min(group, depth - start), own)
                for at in range(count):
                    x = sums[at * WIDTH] * row_scales[row + at] + view(bias, WIDTH)[column]
                    if linear:
                        x = x / (1 + exp2(x * (linear + cubic * (x * x))))
                    out[(row + at) * width + column] = x
