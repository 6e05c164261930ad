import pytest
import torch
from layer_checks import RESIDUAL_DTYPES, amid_nan, same_bits
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm

import moeyard as my
from moeyard.layers.norm import normalize, summed_up
from moeyard.layers.samples import exact_norm
from moeyard.layers.spec import WeightedSum
from moeyard.layers.synthetic import random_norm, random_rows
from moeyard.runtime.accuracy import ROUNDING_LIMIT, worst_row_error
from moeyard.runtime.ops import planned

WIDTH = 256


@pytest.mark.parametrize(("width", "dtype"), [(WIDTH, torch.bfloat16), (4168, torch.float16)])
def test_it_is_the_norm_of_transformers_on_the_rounded_sum(device, backend, width, dtype):
    x, residual = 0.01 * random_rows(2, 3, width, device=device, dtype=dtype)
    weight = random_norm(width, device, dtype)
    module = DeepseekV3RMSNorm(width, eps=1e-4).to(device, torch.float64)
    module.weight.data.copy_(weight)
    normed, summed = my.rms_norm(amid_nan(x), weight, eps=1e-4, residual=amid_nan(residual), backend=backend)
    assert torch.equal(summed, x + residual)
    assert worst_row_error(normed, module(summed.double())) < ROUNDING_LIMIT
    assert same_bits(my.rms_norm(summed, weight, eps=1e-4, backend=backend), normed)


@pytest.mark.parametrize(("width", "dtype"), [(WIDTH, torch.bfloat16), (4168, torch.float16)])
def test_a_residual_in_fp32_is_not_rounded(device, backend, width, dtype):
    x, weight = random_rows(3, width, device=device, dtype=dtype), random_norm(width, device, dtype)
    # Its rows start half a vector apart, and 16 bits would lose what is left of their sum with x.
    residual = torch.full((3, width + 4), torch.nan, device=device)[:, :width]
    residual.copy_(1e-4 * torch.randn(3, width, device=device) - x)
    normed, summed = my.rms_norm(x, weight, eps=0.0, residual=residual, backend=backend)
    assert summed.dtype == torch.float32 and torch.equal(summed, x + residual)
    assert normed.dtype == dtype
    assert worst_row_error(normed, exact_norm(x.double() + residual, weight, 0.0)) < ROUNDING_LIMIT


@pytest.mark.parametrize(("format", "width"), [("fp8_group", 4168), ("fp8_row", 4168), ("mxfp8", WIDTH)])
def test_quantizing_gives_the_bits_of_quantize(device, backend, format, width):
    x, weight = random_rows(4, width, device=device), random_norm(width, device)
    x[1], x[2, 5] = 0, torch.nan
    expected = my.quantize(my.rms_norm(x, weight, backend=backend), format, backend="torch")
    assert same_bits(my.rms_norm(x, weight, out_format=format, backend=backend), expected)


def test_nan_stays_in_its_row_and_no_rows_are_legal(device, backend):
    x, weight = random_rows(3, WIDTH, device=device), random_norm(WIDTH, device)
    clean = my.rms_norm(x, weight, backend=backend)
    x[1, 7] = torch.nan
    normed = my.rms_norm(x, weight, backend=backend)
    assert normed[1].isnan().all() and torch.equal(normed[::2], clean[::2])
    rows, summed = my.rms_norm(x[:0], weight, residual=x[:0], out_format="fp8_group", backend=backend)
    assert rows.shape == summed.shape == (0, WIDTH)


@pytest.mark.parametrize(("width", "top_k", "adds"), [(WIDTH, 2, False), (4168, 9, True)])
@pytest.mark.parametrize("dtype", RESIDUAL_DTYPES)
def test_the_fused_weighted_sum_has_the_bits_of_its_parts(device, native, width, top_k, adds, dtype):
    addend, residual = random_rows(3, width, device=device), torch.randn(3, width).to(device, dtype)
    terms, weight = random_rows(4 * top_k, width, device=device), random_norm(width, device)
    positions = torch.randperm(len(terms), device=device).int()[: 3 * top_k].view(3, top_k)
    # Products with these are exact, so it does not matter whether a compiler fuses them with the adds.
    weights = torch.rand(3, top_k, device=device).bfloat16().float()

    @planned
    def both(plan, x, weight, residual):
        fused = normalize(plan, x, weight, 1e-6, residual, None, native)
        assert len(plan.steps) == 1
        return fused[::2], normalize(plan, summed_up(plan, x, native), weight, 1e-6, residual, None, native)[
            ::2
        ]

    assert same_bits(
        *both(WeightedSum(terms, positions, weights, addend if adds else None), weight, residual)
    )


@pytest.mark.parametrize(("width", "experts", "format"), [(WIDTH, 8, None), (4168, 10, "fp8_group")])
@pytest.mark.parametrize("dtype", RESIDUAL_DTYPES)
def test_the_fused_router_multiplies_the_rounded_norm(device, native, width, experts, format, dtype):
    x, residual = random_rows(3, width, device=device), torch.randn(3, width).to(device, dtype)
    weight, router = random_norm(width, device), random_rows(experts, width, device=device)

    @planned
    def fused(plan, x, weight, residual, router):
        return normalize(plan, x, weight, 1e-6, residual, format, native, keeps_plain=True, router=router)

    result = fused(x, weight, residual, router)
    assert same_bits(
        result[::2], my.rms_norm(x, weight, residual=residual, out_format=format, backend=native)
    )
    assert worst_row_error(result.logits, result.plain.double() @ router.double().T) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 32).bfloat16()}, ValueError, r"x has shape \[2, 32\]; expected \[tokens, 48\]"),
        ({"x": torch.ones(2, 48).half()}, TypeError, "x has dtype torch.float16"),
        ({"weight": torch.ones(48)}, TypeError, "weight has dtype torch.float32"),
        ({"residual": torch.ones(1, 48).bfloat16()}, ValueError, "residual has shape"),
        ({"residual": torch.ones(2, 48).half()}, TypeError, "residual has dtype torch.float16"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"out_format": "mxfp8"}, ValueError, "needs rows of a multiple of 32"),
        ({"out_format": "int4"}, ValueError, "out_format is 'int4'"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        my.rms_norm(**{"x": torch.ones(2, 48).bfloat16(), "weight": torch.ones(48).bfloat16()} | change)
