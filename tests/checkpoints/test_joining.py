import pytest
import torch

from moeyard.checkpoints.joining import deinterleaved_rows, join_rows, split_rows, stack, unstack
from moeyard.formats.encode import encode


def matrix(format, rows, size=1.0):
    return encode(size * torch.randn(rows, 192) * torch.rand(rows, 1), format)


@pytest.mark.parametrize(
    ("first", "second", "rows", "joined"),
    [
        ("fp8_block", "fp8_block", 256, "fp8_block"),
        ("fp8_block", "fp8_block", 160, "fp8_group"),
        ("fp8_block", "fp8_row", 128, "fp8_group"),
        ("fp8_row", "fp8_row", 24, "fp8_row"),
        ("nvfp4", "nvfp4", 24, "nvfp4"),
        ("int4_fp16_64", "int4_fp16_64", 24, "int4_fp16_64"),
        ("mxfp4", "mxfp4", 24, "mxfp4"),
    ],
)
def test_every_value_is_kept(first, second, rows, joined):
    gate, up = matrix(first, rows), matrix(second, rows, size=7.0)
    expected = torch.cat([part.dequantize(torch.float64) for part in (gate, up)])
    whole = join_rows([gate, up])
    assert whole.record.key == joined and torch.equal(whole.dequantize(torch.float64), expected)
    parts = split_rows(unstack(stack([join_rows([up, gate]), whole]))[1], 2)
    assert torch.equal(torch.cat([part.dequantize(torch.float64) for part in parts]), expected)
    assert {part.record.key for part in parts} == {first if first == second else joined}
    assert torch.equal(
        deinterleaved_rows(whole).dequantize(torch.float64), torch.cat((expected[::2], expected[1::2]))
    )


def test_a_split_may_cut_a_block():
    whole = matrix("fp8_block", 320)
    parts = split_rows(whole, 2)
    assert [part.format for part in parts] == ["fp8_group"] * 2
    assert torch.equal(torch.cat([part.dequantize() for part in parts]), whole.dequantize())


@pytest.mark.parametrize("other", [lambda: matrix("nvfp4", 8), lambda: torch.ones(8, 192)])
def test_formats_that_nothing_holds_together(other):
    with pytest.raises(ValueError, match="no format holds both mxfp4 and"):
        join_rows([matrix("mxfp4", 8), other()])
