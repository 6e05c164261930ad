"""Attention of one tile of a token's heads over a run of one of its lists.

No operand is rounded: the scales of a 656-byte row multiply each part's logits, and its softmax weights.
"""

import triton
import triton.language as tl

from moeyard.attention.decode.triton.attend import _add_product
from moeyard.attention.sparse.triton.gather import gather_keys, load_entries, look_up


@triton.constexpr_function
def headroom(product: tl.dtype) -> float:
    """The power of two by which weights are raised, which keeps small ones alive in fp16."""
    return 0.0 if product == tl.bfloat16 else 14.0


@triton.jit
def _hide_masked(logits: tl.tensor, masked: tl.tensor) -> tl.tensor:
    if masked != 0:
        is_masked = (masked >> tl.arange(0, logits.shape[1])) & 1 != 0
        logits = tl.where(is_masked[None, :], -float("inf"), logits)
    return logits


@triton.jit
def _logits(queries: tl.tuple, keys: tl.tuple, has_rope: tl.constexpr, product: tl.constexpr) -> tl.tensor:
    """A branch follows each product, though only the last is needed for the result.

    Where Triton sees one product feed another, it divides the first among the warps by heads alone, and with
    so few heads they repeat each other's work. Branches hide those links, so the warps divide the keys too.
    They also keep the assembler from holding all the parts' logits at once.
    """
    q_latent, q_rope, scale = queries
    latent, scales, rope, masked = keys
    zeros = tl.zeros([q_rope.shape[0], rope.shape[0]], tl.float32)
    logits = _add_product(q_rope, tl.trans(rope), zeros, product) if has_rope else zeros
    for part in tl.static_range(len(latent)):
        if has_rope or part > 0:
            logits = _hide_masked(logits, masked)
        if len(scales) > 0:
            logits += (
                _add_product(q_latent[part], tl.trans(latent[part]), zeros, product) * scales[part][None, :]
            )
        else:
            logits = _add_product(q_latent[part], tl.trans(latent[part]), logits, product)
    return _hide_masked(logits * scale[:, None], masked)


@triton.jit
def _attend_keys(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, has_rope: tl.constexpr, product: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    largest, total, sums = state
    latent, scales, _, _ = keys
    logits = _logits(queries, keys, has_rope, product)
    raised = tl.maximum(largest, tl.max(logits, 1))
    rescale, weights = tl.exp2(largest - raised), tl.exp2(logits - raised[:, None] + headroom(product))
    new_sums: tl.tuple = ()
    for part in tl.static_range(len(sums)):
        shares = (weights * scales[part][None, :] if len(scales) > 0 else weights).to(product)
        new_sums += (_add_product(shares, latent[part], sums[part] * rescale[:, None], product),)
    return raised, total * rescale + tl.sum(weights, 1), new_sums


@triton.jit
def attend_list(
    state: tl.tuple,
    queries: tl.tuple,
    cache: tl.tuple,
    strides: tl.tuple,
    own_list: tl.tuple,
    table: tl.tensor,
    span: tl.tuple,
    widths: tl.tuple,
    step: tl.constexpr,
    stages: tl.constexpr,
    product: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """Adds the entries in `span` to the running maxima, totals and sums."""
    start, end = span
    # Entries are read two steps ahead and their pages one, so that no copy of keys waits for its addresses.
    page, row = look_up(own_list, table, load_entries(own_list, start, end, step), strides[4])
    entries = load_entries(own_list, start + step, end, step)
    # Whatever was hoisted out of the loop would spill.
    for first in tl.range(start, end, step, num_stages=stages, disable_licm=True):
        keys = gather_keys(cache, strides, page, row, own_list[3], widths, len(state[2]))
        state = _attend_keys(state, queries, keys, widths.rope > 0, product)
        page, row = look_up(own_list, table, entries, strides[4])
        entries = load_entries(own_list, first + 2 * step, end, step)
    return state
