"""Each backend against the reference, on random shapes and lengths, in random views amid NaN."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.attention.cache.layouts import DTYPES
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.formats.numbers import ALL_FORMATS, FORMATS, formats_for, partners_of
from moeyard.matmul.samples import grouped_error, in_format, offsets_of, random_values
from moeyard.moe.samples import LAYER_LIMIT, Experts, exact_swiglu
from moeyard.quant.samples import differing_share
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.arithmetic import round_up

few = settings(max_examples=10 if torch.cuda.is_available() else 4)  # the interpreter is slow
indices = st.sampled_from((torch.int32, torch.int64))
halves = st.sampled_from((torch.bfloat16, torch.float16))


def scattered(data, tensor, *, aligned=False):
    """The same values in a view with shuffled leading axes, and gaps whose bytes are all ones."""
    if isinstance(tensor, my.QuantizedTensor):
        return my.QuantizedTensor(scattered(data, tensor.data), scattered(data, tensor.scales), tensor.format)
    step = 16 // tensor.itemsize if aligned or data.draw(st.booleans()) else 1
    start, gaps = step * data.draw(st.integers(0, 2)), st.integers(0, 2)
    strides, span = [1] * tensor.dim(), tensor.shape[-1]
    for axis in data.draw(st.permutations(range(tensor.dim() - 1))):
        strides[axis] = round_up(span, step) + step * data.draw(gaps)
        span = strides[axis] * max(tensor.shape[axis], 1)
    memory = torch.full(((start + span) * tensor.itemsize,), 255, dtype=torch.uint8, device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, strides, start).copy_(tensor)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@few
@given(
    data=st.data(), leading=st.lists(st.integers(1, 4), max_size=3), blocks=st.integers(1, 9), dtype=halves
)
def test_quantize(device, backend, data, leading, blocks, dtype):
    x, format = (
        random_values(*leading, 32 * blocks, device=device).to(dtype),
        data.draw(st.sampled_from([*FORMATS])),
    )
    x = torch.atleast_2d(x) if format == "fp8_block" else x
    q, expected = (
        my.quantize(scattered(data, x), format, backend=backend),
        my.quantize(x, format, backend="torch"),
    )
    assert differing_share(q, expected) == 0


@few
@given(
    data=st.data(),
    counts=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    n=st.integers(1, 80),
    blocks=st.integers(1, 9),
    w_format=st.sampled_from(formats_for("weights")),
    by_counts=st.booleans(),
)
def test_grouped_gemm(device, backend, data, counts, n, blocks, w_format, by_counts):
    a_format = data.draw(st.sampled_from(partners_of(ALL_FORMATS[w_format])))
    shape = (len(counts), max(counts) + 1) if by_counts else (sum(counts) + 1,)
    a = in_format(random_values(*shape, 32 * blocks, device=device), a_format)
    w = in_format(random_values(len(counts), n, 32 * blocks, device=device), w_format)
    offsets = offsets_of(counts, device).to(data.draw(indices))
    rows = {"counts": offsets.diff()} if by_counts else {"offsets": offsets}
    out = scattered(data, torch.zeros(*shape, n, dtype=data.draw(halves), device=device))
    my.grouped_gemm(scattered(data, a), my.pack_weight(w), out=out, backend=backend, **rows)
    assert grouped_error(out, a, w, counts) <= ROUNDING_LIMIT
    assert not out[..., -1, :].any()  # no expert has that row


@few
@given(
    data=st.data(),
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=3),
    heads=st.integers(1, 20),
    queries=st.integers(1, 2),
    kind=st.sampled_from(("bf16", "fp8")),
    page_size=st.sampled_from((16, 64)),
)
def test_mla_decode(device, backend, data, lengths, heads, queries, kind, page_size):
    inputs = Inputs(Shape(tuple(lengths), heads, queries, cache=kind, page_size=page_size), device)
    result = inputs.run(
        q=tuple(scattered(data, part) for part in inputs.q.split((512, 64), dim=2)),
        kv=scattered(data, inputs.kv, aligned=True),
        block_table=scattered(data, inputs.block_table.to(data.draw(indices))),
        seq_lens=scattered(data, inputs.seq_lens.to(data.draw(indices))),
        backend=backend,
    )
    errors = inputs.errors(result)
    assert errors.out <= inputs.shape.limit and errors.lse <= inputs.shape.lse_limit


@few
@given(
    data=st.data(),
    pages=st.integers(1, 4),
    page_size=st.integers(1, 9),
    kind=st.sampled_from(("bf16", "fp16", "fp8")),
)
def test_mla_append(device, backend, data, pages, page_size, kind):
    slots = data.draw(st.lists(st.integers(-2, pages * page_size + 1), unique=True, max_size=8))
    slots = torch.tensor(slots, dtype=data.draw(indices), device=device)
    new = [torch.randn(len(slots), width, device=device).to(data.draw(halves)) for width in (512, 64)]
    expected = torch.randn(pages, page_size, 576, device=device).to(DTYPES[kind])
    kv = scattered(data, expected, aligned=True)
    my.mla_append(kv, *(scattered(data, part) for part in new), slots, backend=backend)
    my.mla_append(expected, *new, slots, backend="torch")
    assert torch.equal(bits(kv), bits(expected))


@few
@given(
    data=st.data(),
    shape=st.tuples(st.integers(1, 10), st.integers(1, 4), st.integers(1, 4)),
    width=st.integers(1, 70) | st.sampled_from([8, 512]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    forms=st.tuples(*[st.sampled_from([list, torch.as_tensor])] * 2),
)
def test_merge_states(device, backend, data, shape, width, dtype, forms):
    outs, lses = torch.randn(*shape, width, device=device).to(dtype), 3 * torch.randn(shape, device=device)
    weights = lses.masked_fill_(lses < -2, -torch.inf).double().exp()
    expected = (outs.double() * weights[..., None]).sum(dim=0) / weights.sum(dim=0).clamp(min=1e-9)[..., None]
    outs[weights == 0] = torch.nan
    given = (form(scattered(data, each)) for form, each in zip(forms, (outs, lses), strict=True))
    out, lse = my.merge_states(*given, backend=backend)
    torch.testing.assert_close(out, expected.to(dtype))
    torch.testing.assert_close(lse, weights.sum(dim=0).log().float())


@few
@given(
    data=st.data(), leading=st.lists(st.integers(1, 4), max_size=3), eighths=st.integers(1, 40), dtype=halves
)
def test_swiglu(device, backend, data, leading, eighths, dtype):
    h = torch.randn(*leading, 16 * eighths, device=device).to(dtype)
    out = my.swiglu(scattered(data, h), backend=backend)
    assert worst_row_error(out, exact_swiglu(h)) <= ROUNDING_LIMIT


@few
@given(data=st.data(), tokens=st.integers(1, 9), experts=st.integers(1, 4), top_k=st.integers(1, 3))
def test_layer(device, backend, data, tokens, experts, top_k):
    hidden, inner = (32 * data.draw(st.integers(2, 5)) for _ in range(2))
    weights = Experts.random(experts, hidden, inner, device)
    x = torch.randn(tokens, hidden, device=device).to(data.draw(halves))
    ids = torch.randint(-1, experts, (tokens, top_k), dtype=data.draw(indices), device=device)
    batch = (x, ids, torch.rand(tokens, top_k, device=device))
    out = weights.layer(backend=backend)(*(scattered(data, each) for each in batch))
    assert worst_row_error(out, weights.exact(*batch)) <= LAYER_LIMIT
