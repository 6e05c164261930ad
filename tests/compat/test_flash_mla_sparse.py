import math

import pytest
import torch

from moeyard.attention.sparse.inputs import Inputs, Shape
from moeyard.attention.sparse.samples import compare_sparse_mla
from moeyard.compat import flash_mla


def decode(library, given, **options):
    """Two requests of two queries."""
    lists = {"indices": given["indices"], "extra_indices_in_kvcache": given["extra_indices"]}
    return library.flash_mla_with_kvcache(
        *(given["q"].unflatten(0, (2, 2)), given["kv"][:, :, None], None, None, 512),
        library.get_mla_metadata()[0],
        softmax_scale=given["softmax_scale"],
        attn_sink=given["sinks"],
        extra_k_cache=given["extra_kv"][:, :, None],
        use_legacy=True,
        **{name: each.unflatten(0, (2, 2)) for name, each in lists.items()},
        **options,
    )


def prefill(library, given, **options):
    operands = given["q"], given["kv"], given["indices"][:, None], given["softmax_scale"]
    return library.flash_mla_sparse_fwd(
        *operands, 512, given["sinks"], given["lengths"], use_legacy=True, **options
    )


def assert_close(result, expected):
    marked = expected[1].masked_fill(expected[1] == -math.inf, math.inf)
    errors = compare_sparse_mla(result, (expected[0], marked, *expected[2:]))
    assert [each for each in errors if not each.size <= each.limit] == []


def test_sparse_decode_has_one_length_a_request(device):
    inputs = Inputs(Shape(4, 3, (20, 9), "fp8_584", sinks=True), device)
    out, lse = decode(flash_mla, inputs.arguments, kv_format="V4")
    assert_close((out.flatten(0, 1), lse.mT.flatten(0, 1)), inputs.expected())
    lengths = torch.tensor([5, 7], dtype=torch.int32, device=device)
    out, lse = decode(flash_mla, inputs.arguments, topk_length=lengths, extra_topk_length=lengths - 5)
    lengths = lengths.repeat_interleave(2)
    assert_close(
        (out.flatten(0, 1), lse.mT.flatten(0, 1)), inputs.run(lengths=lengths, extra_lengths=lengths - 5)
    )
    for refused in ({"causal": True}, {"kv_format": "V32"}):
        with pytest.raises(ValueError, match=next(iter(refused))):
            decode(flash_mla, inputs.arguments, **refused)


def test_sparse_prefill_gives_its_statistics_in_either_base(device):
    inputs = Inputs(Shape(4, 3, (20,), page_sizes=(1, 1), lengths=True, sinks=True), device)
    for in_base_2, unit in ((None, 1), (True, math.log(2))):
        out, largest, lse = prefill(flash_mla, inputs.arguments, return_log2_lse=in_base_2)
        assert_close((out, lse * unit, largest * unit), inputs.expected())
    assert prefill(flash_mla, inputs.arguments, return_log2_lse=False)[1:] == (None, None)


def test_indexer_topk_is_not_taken_for_use_legacy(device):
    given = Inputs(Shape(4, 3, (20,), page_sizes=(1, 1)), device).arguments
    with pytest.raises(ValueError, match="indexer_topk is not supported"):
        flash_mla.flash_mla_sparse_fwd(
            given["q"], given["kv"], given["indices"][:, None], 1.0, 512, None, None, 512
        )


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (decode, Shape(4, 64, (128, 128), "fp8_584", sinks=True)),
        (prefill, Shape(4, 64, (128,), page_sizes=(1, 1), lengths=True, sinks=True)),
    ],
)
def test_flash_mla_itself_agrees(device, call, shape):
    original = pytest.importorskip("flash_mla")
    given = Inputs(shape, device).arguments
    for prefix in ("", "extra_")[: len(shape.k)]:  # it takes only -1 for a mask, and may read other slots
        kv, indices = given[f"{prefix}kv"], given[f"{prefix}indices"]
        indices[indices >= kv.shape[:2].numel()] = -1
        kv.view(torch.uint8).masked_fill_(kv.view(torch.uint8) == 255, 0)
    if shape.lengths:  # it does not clamp them
        given["lengths"].clamp_(1, shape.k[0])
    for ours, theirs in zip(call(flash_mla, given), call(original, given), strict=True):
        torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)
