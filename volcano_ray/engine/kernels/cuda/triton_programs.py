"""The Triton programs. `triton_kernels` launches them."""

# Triton takes annotations as compile-time markers, so the other parameters carry none.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

BLOCK_FIELDS = tl.constexpr(5)  # first row, rows, first key, keys, kind
# The kinds: a shared block, an own block with no shared one, and an own block that follows one.
SHARED, ALONE, FOLLOWING = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def add_norm(
    hidden,
    update,
    weight,
    out,
    epsilon,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(hidden + at, inside, other=0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(hidden + at, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + epsilon)
    gain = tl.load(weight + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + at, (wide * scale * gain).to(x.dtype), inside)


@triton.jit
def gate(gate_and_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = gate_and_up + row * 2 * WIDTH + columns
    x = tl.load(source, inside, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (x * tl.sigmoid(x) * up).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def int8_product(
    rows,
    weight,
    scales,
    out,
    count,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
):
    """A linear layer that reads its weight in 8 bits, and widens it in registers."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    for group in range(GROUPS):
        across = group * GROUP + tl.arange(0, GROUP)[None, :]
        down = group * GROUP + tl.arange(0, GROUP)[:, None]
        left = tl.load(rows + row * DEPTH + across, (row < count) & (across < DEPTH), other=0.0)
        right = tl.load(weight + column * DEPTH + down, (column < WIDTH) & (down < DEPTH), other=0)
        scale = tl.load(scales + column * GROUPS + group, column < WIDTH, other=0.0)
        sums += tl.dot(left, right.to(left.dtype), input_precision="ieee") * scale
    inside = (row < count) & (column < WIDTH)
    tl.store(out + row * WIDTH + column, sums.to(out.dtype.element_ty), inside)


@triton.jit
def rotate_and_store(
    qkv,
    cache,
    turns,
    slots,
    norms,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
):
    """Turns the queries in place, and writes turned keys and plain values to the pool."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = tl.arange(0, SIZE)[None, :]
    inside = head < HEADS + 2 * KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + column
    x = tl.load(source, inside, other=0.0)
    wide = x.to(tl.float32)
    if NORM:
        gain = tl.load(norms + tl.where(head < HEADS, 0, SIZE) + column).to(tl.float32)
        wide *= tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + epsilon)[:, None] * gain
    real, imaginary = tl.split(tl.reshape(wide, (BLOCK, SIZE // 2, 2)))
    turn = tl.load(turns + row * SIZE + column)
    cosine, sine = tl.split(tl.reshape(turn, (1, SIZE // 2, 2)))
    pairs = tl.join(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
    x = tl.where(head < HEADS + KV_HEADS, tl.reshape(pairs, (BLOCK, SIZE)).to(x.dtype), x)
    tl.store(source, x, head < HEADS)
    slot = tl.load(slots + row).to(tl.int64)
    tl.store(
        cache + (slot * 2 * KV_HEADS + head - HEADS) * SIZE + column, x, inside & (head >= HEADS)
    )


@triton.jit
def attend(
    qkv,
    cache,
    blocks,
    key_slots,
    part_out,
    part_weight,
    out,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FINISH: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One KV head, block and split of its keys, by online softmax straight from the pool.

    It leaves a part: an output and its log-sum-exp (base 2), in float32. With FINISH, an own block
    instead starts from its shared block's part, which merges the two, and writes `out`.
    """
    kv_head, split = tl.program_id(0), tl.program_id(2)
    block = blocks + tl.program_id(1) * BLOCK_FIELDS
    first_row, rows = tl.load(block), tl.load(block + 1)
    first_key, keys, kind = tl.load(block + 2), tl.load(block + 3), tl.load(block + 4)
    if rows == 0:  # padding
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row_in_block = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (first_row + row_in_block).to(tl.int64)
    live = row_in_block < rows
    column = tl.arange(0, SIZE)[None, :]
    q_at = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + column
    q = tl.load(qkv + q_at, live[:, None], other=0.0)
    query = row * HEADS + head
    seen = tl.minimum(tl.where(kind == SHARED, keys, keys - rows + 1) + row_in_block, keys)

    LOWEST: tl.constexpr = -1e30  # finite, since a row may see no key of a split
    if FINISH:
        # Not `live & (kind == ...)`: the interpreter broadcasts a scalar comparison as integers.
        resumes = row_in_block < tl.where(kind == FOLLOWING, rows, 0)
        peak = tl.load(part_weight + query, resumes, other=LOWEST)
        total = resumes.to(tl.float32)
        mixed = tl.load(part_out + query[:, None] * SIZE + column, resumes[:, None], other=0.0)
    else:
        peak = tl.full((QUERIES,), LOWEST, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, SIZE), tl.float32)

    SCALE: tl.constexpr = 1.4426950408889634 / SIZE**0.5  # log2(e), for exp2
    span = tl.cdiv(keys, SPLITS * KEYS) * KEYS
    for start in range(split * span, tl.minimum(split * span + span, keys), KEYS):
        key = start + tl.arange(0, KEYS)
        # Padding repeats the last key, so that no unwritten slot is read.
        slot = tl.load(key_slots + first_key + tl.minimum(key, keys - 1)).to(tl.int64)
        k_at = cache + (slot * 2 * KV_HEADS + kv_head)[:, None] * SIZE + column
        scores = tl.dot(q, tl.trans(tl.load(k_at)), input_precision="ieee") * SCALE
        scores = tl.where(key[None, :] < seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v = tl.load(k_at + KV_HEADS * SIZE)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # the peak's own weight is 1, so this changes only an empty sum
    mixed = mixed * (1 / total)[:, None]
    if FINISH:
        tl.store(out + query[:, None] * SIZE + column, mixed.to(q.dtype), live[:, None])
    else:
        part = query
        if SPLITS > 1:  # the shared block's parts, then the own block's
            part = query * 2 * SPLITS + split
            tl.store(part_weight + part, LOWEST, row_in_block < tl.where(kind == ALONE, rows, 0))
            part += tl.where(kind == SHARED, 0, SPLITS)
        tl.store(part_out + part[:, None] * SIZE + column, mixed, live[:, None])
        tl.store(part_weight + part, peak + tl.log2(total), live)


@triton.jit
def merge(part_out, part_weight, out, SIZE: tl.constexpr, PARTS: tl.constexpr):
    """Joins one query's parts. A part with no weight may never have been written."""
    query = tl.program_id(0).to(tl.int64)
    part, column = query * PARTS + tl.arange(0, PARTS), tl.arange(0, SIZE)
    logarithms = tl.load(part_weight + part)
    parts = tl.load(part_out + part[:, None] * SIZE + column[None, :])
    weights = tl.exp2(logarithms - tl.max(logarithms, 0))[:, None]
    mixed = tl.sum(tl.where(weights > 0, parts * weights, 0.0), 0) / tl.sum(weights)
    tl.store(out + query * SIZE + column, mixed.to(out.dtype.element_ty))
