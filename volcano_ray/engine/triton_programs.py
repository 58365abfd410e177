"""The Triton programs. `triton_kernels` launches them."""

# Triton takes annotations as compile-time markers, so the other parameters carry none.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

BLOCK_FIELDS = tl.constexpr(5)  # first row, rows, first key, keys, has a shared part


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


@triton.jit
def rotate_and_store(
    qkv,
    cache,
    rotations,
    positions,
    slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Turns the queries in place, and writes turned keys and plain values to the pool."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = tl.arange(0, SIZE)[None, :]
    inside = head < HEADS + 2 * KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + column
    x = tl.load(source, inside, other=0.0)
    real, imaginary = tl.split(tl.reshape(x.to(tl.float32), (BLOCK, SIZE // 2, 2)))
    turn = tl.load(rotations + tl.load(positions + row) * SIZE + column)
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
    shared_out,
    shared_weight,
    out,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OWN: tl.constexpr,
):
    """One block and one KV head, by online softmax over slots read straight from the pool.

    A shared block leaves its output and log-sum-exp (base 2) in float32. An own block starts
    from those, which merges the two.
    """
    block = blocks + tl.program_id(0) * BLOCK_FIELDS
    rows = tl.load(block + 1)
    if rows == 0:  # padding
        return
    first_key = tl.load(block + 2)
    keys = tl.load(block + 3)
    kv_head = tl.program_id(1)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row_in_block = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (tl.load(block) + row_in_block).to(tl.int64)
    live = row_in_block < rows
    column = tl.arange(0, SIZE)[None, :]
    q_at = (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + column
    q = tl.load(qkv + q_at, live[:, None], other=0.0)
    weight_at = row * HEADS + head
    out_at = weight_at[:, None] * SIZE + column

    if OWN:
        # Not `live & (flag != 0)`: the interpreter broadcasts a scalar comparison as integers.
        resumes = row_in_block < tl.where(tl.load(block + 4) != 0, rows, 0)
        peak = tl.load(shared_weight + weight_at, resumes, other=float("-inf"))
        total = resumes.to(tl.float32)
        mixed = tl.load(shared_out + out_at, resumes[:, None], other=0.0)
        seen = tl.minimum(keys - rows + 1 + row_in_block, keys)
    else:
        peak = tl.full((QUERIES,), float("-inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, SIZE), tl.float32)
        seen = tl.zeros((QUERIES,), tl.int32) + keys

    SCALE: tl.constexpr = 1.4426950408889634 / SIZE**0.5  # log2(e), for exp2
    for start in range(0, keys, KEYS):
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

    mixed = mixed / total[:, None]
    if OWN:
        tl.store(out + out_at, mixed.to(out.dtype.element_ty), live[:, None])
    else:
        tl.store(shared_out + out_at, mixed, live[:, None])
        tl.store(shared_weight + weight_at, peak + tl.log2(total), live)
