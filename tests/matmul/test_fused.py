import pytest
import torch

import moeyard as my
from moeyard.matmul import fused
from moeyard.matmul.samples import in_format, offsets_of, random_values, select
from moeyard.matmul.space import Gate
from moeyard.runtime.accuracy import worst_row_error
from moeyard.runtime.ops import planned

can_gather, gated_product = planned(fused.can_gather), planned(fused.gated_product)
gathered_gated_product = planned(fused.gathered_gated_product)
scattered_product = planned(fused.scattered_product)


def setup(device, counts, n, k, a_format, w_format="mxfp4"):
    """Operands and options; a single count makes a dense product."""
    experts = (len(counts),) if len(counts) > 1 else ()
    w = my.pack_weight(in_format(random_values(*experts, n, k, device=device) / 8, w_format))
    options = {"bias": torch.randn(*experts, n, device=device)}
    if experts:
        options["offsets"] = offsets_of(counts, device)
    return in_format(random_values(sum(counts), k, device=device), a_format), w, options


def unfused(a, w, options):
    return (my.grouped_gemm if "offsets" in options else my.gemm)(a, w, out_dtype=torch.float32, **options)


PAIRS = [("bf16", "mxfp4"), ("fp8_group", "fp8_block")]
CASES = [([3], 384, 4096), ([700], 4224, 256), ([33, 0, 2], 640, 288), ([300, 256, 0, 700], 5760, 160)]


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), [*PAIRS, ("fp8_row", "mxfp4"), ("fp16", "nvfp4")])
@pytest.mark.parametrize("gate", [Gate(), Gate(alpha=1.702, up_offset=1.0, limit=1.5)])
@pytest.mark.parametrize(("counts", "n", "k"), CASES)
def test_gated_product_is_the_activation_of_the_product(device, counts, n, k, gate, a_format, w_format):
    a, w, options = setup(device, counts, n, k, a_format, w_format)
    g, up = unfused(a, w, options).double().chunk(2, dim=-1)
    g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
    expected = g * torch.sigmoid(gate.alpha * g) * (up + gate.up_offset)
    assert worst_row_error(gated_product(a, w, gate, **options), expected) <= 5e-3


@pytest.mark.hopper
@pytest.mark.parametrize(("a_format", "w_format"), [*PAIRS, ("fp16", "mxfp4"), ("fp8_row", "mxfp4")])
@pytest.mark.parametrize(("counts", "n", "k"), [([1, 0, 2], 384, 4128), *CASES[2:]])
def test_gathering_gives_the_bits_of_gathered_rows(device, counts, n, k, a_format, w_format):
    _, w, options = setup(device, counts, n, k, a_format, w_format)
    values = random_values(50, k, device=device)
    values[1::2] = torch.nan  # what follows each row in memory
    a = in_format(values, a_format)
    sources = 2 * torch.randint(25, (sum(counts),), dtype=torch.int32, device=device)
    options |= {"expected_rows": max(counts), "batch_invariant": True, "out_dtype": torch.bfloat16}
    assert can_gather(a_format, w, None)
    expected = gated_product(select(a, sources), w, Gate(), **options)
    assert torch.equal(gathered_gated_product(a, sources, w, Gate(), **options), expected)


@pytest.mark.hopper
@pytest.mark.parametrize(("counts", "n", "k"), CASES)
@pytest.mark.parametrize(("a_format", "w_format"), PAIRS)
def test_scattered_product_writes_each_row_to_its_address(device, counts, n, k, a_format, w_format):
    a, w, options = setup(device, counts, n, k, a_format, w_format)
    home = torch.zeros(sum(counts), n, dtype=torch.bfloat16, device=device)
    places = torch.randperm(sum(counts), device=device)
    addresses, expected = home.data_ptr() + places * home[0].nbytes, unfused(a, w, options)
    addresses[1], expected[1] = 0, 0
    assert scattered_product(a, w, addresses, **options)
    assert worst_row_error(home[places], expected) <= 5e-3


def test_other_backends_and_ragged_halves_decline(device):
    a, w, options = setup(device, [2], 128, 32, "bf16")
    assert gated_product(a, w, Gate(), backend="torch", **options) is None
    assert not scattered_product(a, w, torch.zeros(2, dtype=torch.int64, device=device), backend="torch")
    assert gated_product(*setup(device, [2], 96, 32, "bf16")[:2], Gate()) is None
