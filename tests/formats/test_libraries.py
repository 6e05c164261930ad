"""The formats of published checkpoints, against the libraries that write and read those."""

from types import SimpleNamespace

import pytest
import torch

import moeyard as my

GROUPS = {"fp8_block": (128, 128), "fp8_group": (1, 128)}


@pytest.fixture
def ct():
    """What these tests need of compressed-tensors."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.nvfp4 import helpers as fp4
    from compressed_tensors.compressors.pack_quantized import helpers as int4
    from compressed_tensors.quantization import utils

    return SimpleNamespace(**vars(quantization) | vars(utils) | {"fp4": fp4, "int4": int4})


def weights(*shape):
    """Neighbouring blocks differ in size."""
    return torch.randn(shape) * torch.rand(shape[0], 1) * torch.linspace(0.5, 3, shape[1])


def scales_of(ct, x, arguments, **options):
    groups = x.unflatten(1, (-1, arguments.group_size))
    return ct.calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, **options)[0]


@pytest.mark.parametrize("format", GROUPS)
def test_block_fp8_as_in_transformers(format):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = SimpleNamespace(weight_block_size=GROUPS[format], scale_fmt="float")
    x, quantizer = weights(640, 768), SimpleNamespace(quantization_config=config)
    x[576:], x[:, 704:] = 0, 0  # transformers takes whole blocks only
    theirs = fp8.Fp8Quantize(quantizer).convert({"w.weight": [x]})
    data, scales = theirs["w.weight"], theirs["w.weight_scale_inv"]
    ours = my.quantize(x[:576, :704], format)
    # It multiplies by a reciprocal, so a value next to a tie may go the other way.
    torch.testing.assert_close(ours.scales, scales[:576], rtol=3e-7, atol=0)
    steps = ours.data.view(torch.uint8).int() - data.view(torch.uint8)[:576, :704]
    assert steps.abs().max() <= 1 and steps.count_nonzero() < 20

    decoded = fp8.Fp8Dequantize(quantizer)._dequantize_one(data, scales)
    assert torch.equal(
        my.QuantizedTensor(data[:576, :704], scales[:576], format).dequantize(), decoded[:576, :704]
    )


def test_nvfp4_as_in_compressed_tensors(ct):
    x, arguments = weights(64, 256), ct.preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    found = my.quantize(x, "nvfp4").global_scale
    torch.testing.assert_close(1 / found, ct.generate_gparam(x.min(), x.max())[None], rtol=3e-7, atol=0)

    # Its global scale divides, and a power of two makes that the same thing.
    factor = found.log2().ceil().exp2()
    ours, options = my.quantize(x, "nvfp4", global_scale=factor), {"global_scale": 1 / factor[0]}
    scales = scales_of(ct, x, arguments, **options)
    assert torch.equal(ours.scales.float(), scales)
    elements = ct.fp4.unpack_fp4_from_uint8(ours.data, *x.shape, dtype=torch.float32)
    assert torch.equal(elements, ct.quantize(x, scales, None, arguments, **options))
    assert torch.equal(ours.dequantize(), ct.dequantize(elements, scales, None, arguments, **options))


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 32), (torch.float16, 64), (torch.bfloat16, 128)]
)
def test_int4_as_in_compressed_tensors(ct, dtype, size):
    x = weights(64, 256).to(dtype)
    arguments = ct.QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=size)
    ours, scales = my.quantize(x, "int4", group_size=size), scales_of(ct, x, arguments)
    assert torch.equal(ours.scales, scales)
    # In 16 bits it would round each quotient twice.
    elements = ct.quantize(x.float(), scales.float(), None, arguments, dtype=torch.int8)
    assert torch.equal(ours.data.view(torch.int32), ct.int4.pack_to_int32(elements, 4))
    assert torch.equal(ours.dequantize(dtype), ct.dequantize(elements, scales, None, arguments))
