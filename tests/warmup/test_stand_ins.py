import pytest
import torch

from moeyard.formats.numbers import formats_for
from moeyard.matmul.layouts import layout_for
from moeyard.matmul.samples import in_format
from moeyard.matmul.weight import pack_as
from moeyard.warmup.stand_ins import packed


@pytest.mark.parametrize("shape", [(70, 160), (2, 200, 1056)])
@pytest.mark.parametrize("format", formats_for("weights"))
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1250"])  # one for each layout
def test_a_weight_with_no_memory_looks_like_a_trained_one(arch, format, shape):
    def looks(weight):
        description, *tensors = weight.as_arguments()
        return description, [(each.shape, each.dtype, each.is_contiguous()) for each in tensors]

    real = pack_as(in_format(0.02 * torch.randn(shape), format), layout_for(arch))
    stand_in = packed(format, shape, arch)
    assert looks(stand_in) == looks(real)
    assert all(tensor.is_meta for tensor in stand_in.tensors)
