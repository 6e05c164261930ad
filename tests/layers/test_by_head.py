import pytest
import torch
from layer_checks import amid_nan, same_bits

import moeyard as my
from moeyard.layers.native import head_product
from moeyard.layers.synthetic import random_rows, random_weight
from moeyard.runtime import memo
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error


@pytest.mark.parametrize(
    ("tokens", "heads", "n", "k", "dtype"),
    [(1, 2, 128, 512, torch.bfloat16), (27, 3, 96, 192, torch.float16)],
)
def test_it_is_the_product_in_float64(device, backend, tokens, heads, n, k, dtype):
    a, w = (random_rows(*shape, k, device=device, dtype=dtype) for shape in ((tokens, heads), (heads, n)))
    expected = torch.stack([a[:, head].double() @ w[head].double().T for head in range(heads)], dim=1)
    out = my.gemm_by_head(amid_nan(a), w, backend=backend)
    assert worst_row_error(out.view(expected.shape), expected) < ROUNDING_LIMIT
    assert my.gemm_by_head(a[:0], w, out_format="fp8_group", backend=backend).shape == (0, heads * n)


@pytest.mark.parametrize("stored", ["bf16", "fp8_block"])
def test_a_rows_bits_depend_on_no_other_row_and_on_no_shape_of_block(device, native, monkeypatch, stored):
    a, w = random_rows(73, 2, 512, device=device), random_weight(stored, 2, 128, 512, device=device)
    spread = my.gemm_by_head(a, w, backend=native)  # a block for each tile
    alone = my.gemm_by_head(a[33:34], w, backend=native)
    a[32], a[34, 1, 3] = torch.nan, torch.inf
    monkeypatch.setattr(head_product, "_WARPS_PER_SM", 0)  # one block takes more tiles than its ring holds
    memo.forget()
    plain = my.gemm_by_head(a, w, backend=native)
    assert same_bits(plain[33:34], alone) and plain[:32].isfinite().all() and plain[35:].isfinite().all()
    assert same_bits((plain[:32], plain[35:]), (spread[:32], spread[35:]))
    expected = my.quantize(plain, "fp8_group", backend="torch")
    assert same_bits(my.gemm_by_head(a, w, out_format="fp8_group", backend=native), expected)


@pytest.mark.parametrize(
    ("n", "k", "dtype"), [(128, 512, torch.bfloat16), (256, 128, torch.bfloat16), (160, 192, torch.float16)]
)
def test_block_fp8_gives_the_bits_of_its_rounded_values(device, backend, n, k, dtype):
    a = random_rows(3, 2, k, device=device, dtype=dtype)
    codes = torch.randint(0x7F, (2, n, k), device=device) + 0x80 * torch.randint(2, (2, n, k), device=device)
    scales = torch.rand(2, -(-k // 128), -(-n // 128), device=device).mT / 100
    codes[1, n - 1, k - 1] = 0x7F
    w = my.QuantizedTensor(codes.byte(), scales, "fp8_block")
    rounded = w.dequantize(dtype)
    out, expected = (my.gemm_by_head(a, each, backend=backend) for each in (w, rounded))
    assert out[:, :-1].isfinite().all() and out[:, -1].isnan().all()
    if backend != "triton":  # its compiler orders a sum by the width of what was loaded
        assert same_bits(out[:, :-1], expected[:, :-1])
    one_hot = torch.eye(k, dtype=dtype, device=device)[:, None].repeat(1, 2, 1)
    each_weight = my.gemm_by_head(one_hot, w, backend=backend)
    assert torch.equal(each_weight[:, :-1], rounded.flatten(0, 1).T[:, :-1])


@pytest.mark.parametrize(
    ("tokens", "n", "k", "dtype"), [(1, 128, 512, torch.bfloat16), (27, 160, 192, torch.float16)]
)
def test_block_fp8_is_the_product_in_float64(device, backend, tokens, n, k, dtype):
    a = random_rows(tokens, 3, k, device=device, dtype=dtype)
    codes = torch.randn(3, n, k, device=device).to(torch.float8_e4m3fn)
    scales = 0.1 + torch.rand(3, -(-n // 128), -(-k // 128), device=device)
    spread = scales.repeat_interleave(128, dim=1).repeat_interleave(128, dim=2)[:, :n, :k]
    expected = torch.einsum("thk,hnk->thn", a.double(), (codes.float() * spread).to(dtype).double())
    out = my.gemm_by_head(amid_nan(a), my.QuantizedTensor(codes, scales, "fp8_block"), backend=backend)
    assert worst_row_error(out.view(expected.shape), expected) < ROUNDING_LIMIT


def test_sizes_that_the_native_kernel_lacks_are_declined(device, native):
    a, w = random_rows(2, 2, 40, device=device), random_rows(2, 20, 40, device=device)
    with pytest.raises(my.BackendError, match="a head's matrix is 20 by 40"):
        my.gemm_by_head(a, w, backend=native)
    assert (
        worst_row_error(*(my.gemm_by_head(a, w, backend=each) for each in ("triton", "torch")))
        < ROUNDING_LIMIT
    )


def test_a_wrong_argument_is_named():
    a, w = torch.ones(2, 3, 32).bfloat16(), torch.ones(3, 8, 32).bfloat16()
    with pytest.raises(ValueError, match=r"a has shape \[2, 3, 32\]; expected \[tokens, 2, 32\]"):
        my.gemm_by_head(a, w[:2])
    with pytest.raises(TypeError, match=r"a has dtype torch\.float16"):
        my.gemm_by_head(a.half(), w)
    with pytest.raises(ValueError, match="w's format is 'mxfp4'"):
        my.gemm_by_head(a, my.quantize(w, "mxfp4"))
    with pytest.raises(ValueError, match="expected no empty axis"):
        my.gemm_by_head(a, w[:, :0])
