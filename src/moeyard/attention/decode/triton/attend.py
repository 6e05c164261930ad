"""Attention of one tile of query rows over a run of one request's keys.

No operand is rounded. Each is widened to the type of the products, or is the sum of two terms of it.
Tokens and columns lie on the products' first axis, so that few query rows waste little.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_hip_cdna3

from moeyard.attention.triton_operands import LOWEST

_SCALE_GROUPS = tl.constexpr(4)


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Bytes stand for fp8 on GPUs that have no such type. Its bits, moved into an fp16, spell 2^-8 of it."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x7F) << 7 | (bits & 0x80) << 8)
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    elif values.dtype.is_fp8():
        values = values.to(tl.float16)
    return values


@triton.jit
def _load_rows(rows: tl.tensor, present: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, block)[None, :]
    mask = present[:, None] if width == block else present[:, None] & (columns < width)
    return tl.load(rows[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def load_queries(
    latent_rows: tl.tensor, rope_rows: tl.tensor, live: tl.tensor, widths: tl.tuple, product: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two parts, and for each row the factor that undoes their scaling."""
    latent = _load_rows(latent_rows, live, widths.latent, widths.latent_block)
    rope = _load_rows(rope_rows, live, widths.rope, widths.rope_block)
    factor = tl.full(live.shape, 1.0, tl.float32)
    if latent.dtype == tl.bfloat16 and product == tl.float16:
        # A power of two moves each row's largest value to fp16's top binade.
        latent, rope = latent.to(tl.float32), rope.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(latent), 1), tl.max(tl.abs(rope), 1))
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 16)
        up = ((2 * 127 + 15 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        factor = ((exponent - 15) << 23).to(tl.float32, bitcast=True)
        latent, rope = (latent * up).to(product), (rope * up).to(product)
    elif latent.dtype.primitive_bitwidth == 8 and not product.is_fp8():
        latent, rope = widened(latent).to(product), widened(rope).to(product)
    return latent, rope, factor


@triton.jit
def _remainder(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (values.to(tl.float32) - values.to(dtype).to(tl.float32)).to(dtype)


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, sums: tl.tensor, product: tl.constexpr) -> tl.tensor:
    """An operand of another type is taken as two terms, which hold 16 bits of it."""
    sums = tl.dot(left.to(product), right.to(product), sums)
    if left.dtype != product:
        sums = tl.dot(_remainder(left, product), right.to(product), sums)
    if right.dtype != product:
        sums = tl.dot(left.to(product), _remainder(right, product), sums)
    return sums


@triton.jit
def _sliced(rows: tl.tensor, slices: tl.constexpr) -> tl.tensor:
    return tl.permute(tl.reshape(rows, [rows.shape[0], slices, rows.shape[1] // slices]), 1, 0, 2)


@triton.jit
def _latent_logits(
    keys: tl.tensor, queries: tl.tensor, slices: tl.constexpr, product: tl.constexpr
) -> tl.tensor:
    """With a slice of the columns each, warps need not all hold the whole of both operands."""
    if slices == 1:
        zeros = tl.zeros([keys.shape[0], queries.shape[0]], tl.float32)
        logits = _add_product(keys, tl.trans(queries), zeros, product)
    else:
        zeros = tl.zeros([slices, keys.shape[0], queries.shape[0]], tl.float32)
        right = tl.permute(_sliced(queries, slices), 0, 2, 1)
        logits = tl.sum(_add_product(_sliced(keys, slices), right, zeros, product), 0)
    return logits


@triton.jit
def _load_keys(
    cache: tl.tuple,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    widths: tl.tuple,
    paging: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Tokens from `end` on, and pages outside the cache, read as zeros."""
    latent_base, rope_base, scales_base, pages, strides = cache
    page_size: tl.constexpr = paging.page_size
    step: tl.constexpr = paging.step
    position = start + tl.arange(0, step)
    column = start // page_size
    first = start - column * page_size
    if page_size % step == 0:
        page = tl.load(table + column).to(tl.int64)
        row, ahead = tl.cast(first, tl.int64), tl.arange(0, step)  # constant offsets need no registers
    else:
        page = tl.load(table + position // page_size, mask=position < end, other=-1).to(tl.int64)
        row, ahead = (position % page_size).to(tl.int64), 0
    in_cache = (page >= 0) & (page < pages)
    if paging.descriptors:
        # Descriptors become asynchronous block copies, on GPUs that have them.
        page = tl.where(in_cache, page, 0)
        filled = tl.where(in_cache, tl.minimum(first + end - start, page_size), 0)
        latent = tl.make_tensor_descriptor(
            latent_base + page * strides[0],
            [filled, widths.latent],
            [strides[1], 1],
            [step, widths.latent_block],
        ).load([first, 0])
        rope = tl.make_tensor_descriptor(
            rope_base + page * strides[2], [filled, widths.rope], [strides[3], 1], [step, widths.rope_block]
        ).load([first, 0])
    else:
        present = (position < end) & in_cache
        offset = page * strides[0] + row * strides[1]
        latent = _load_rows(
            latent_base + offset + ahead * strides[1], present, widths.latent, widths.latent_block
        )
        rope = _load_rows(
            rope_base + page * strides[2] + row * strides[3] + ahead * strides[3],
            present,
            widths.rope,
            widths.rope_block,
        )
        if scales_base is not None:
            scales = _load_rows(
                scales_base + offset // 4 + ahead * (strides[1] // 4), present, _SCALE_GROUPS, _SCALE_GROUPS
            )
            groups = tl.reshape(
                widened(latent).to(tl.float32), [step, _SCALE_GROUPS, widths.latent_block // _SCALE_GROUPS]
            )
            latent = tl.reshape(groups * scales[:, :, None], [step, widths.latent_block])
    return latent, rope


@triton.jit
def attend(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    scale: tl.tensor,
    keys_seen: tl.tensor,
    cache: tl.tuple,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    widths: tl.tuple,
    paging: tl.tuple,
    product: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalized result, and its lse in base 2."""
    rows: tl.constexpr = q_latent.shape[0]
    step: tl.constexpr = paging.step
    weight_type: tl.constexpr = tl.bfloat16 if product == tl.bfloat16 else tl.float16
    headroom: tl.constexpr = 0.0 if product == tl.bfloat16 else 14.0  # keeps small weights alive in fp16
    largest = tl.full([rows], LOWEST, tl.float32)
    totals = tl.zeros([step, rows], tl.float32)
    sums = tl.zeros([widths.latent_block, rows], tl.float32)
    # Scaled rows are widened to fp32, which on these GPUs would spill. So each warp takes a slice of the
    # columns, and on Blackwell the addresses are computed anew at each step.
    on_gfx942: tl.constexpr = cache[2] is not None and is_hip_cdna3()
    on_blackwell: tl.constexpr = cache[2] is not None and cuda_capability_geq(10)
    slices: tl.constexpr = 4 if on_gfx942 else 8 if on_blackwell else widths.slices
    for first in tl.range(start, end, step, num_stages=paging.stages, disable_licm=on_blackwell):
        latent, rope = _load_keys(cache, table, first, end, widths, paging)
        values = widened(latent)
        if not product.is_fp8():
            latent, rope = values, widened(rope)
        logits = _latent_logits(latent, q_latent, slices, product)
        if widths.rope > 0:
            logits = _add_product(rope, tl.trans(q_rope), logits, product)
        seen = (first + tl.arange(0, step))[:, None] < keys_seen[None, :]
        logits = tl.where(seen, logits * scale[None, :], -float("inf"))

        raised = tl.maximum(largest, tl.max(logits, 0))
        rescale = tl.exp2(largest - raised)
        weights = tl.exp2(logits - raised[None, :] + headroom)
        largest, totals = raised, totals * rescale[None, :] + weights
        sums = _add_product(tl.trans(values), weights.to(weight_type), sums * rescale[None, :], weight_type)
    total = tl.sum(totals, 0)
    return tl.trans(sums * tl.where(total == 0, 0.0, 1 / total)[None, :]), largest + (
        tl.log2(total) - headroom
    )
