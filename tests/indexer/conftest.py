import shutil

import hopper_shim
import pytest
import torch


@pytest.fixture(params=["torch", "triton", "shim", pytest.param("native", marks=pytest.mark.hopper)])
def backend(request):
    """Each backend in turn. Without a GPU, the shim runs the C++ kernels."""
    if request.param != "shim":
        yield request.param
        return
    if torch.cuda.is_available() or not shutil.which(hopper_shim.COMPILER):
        pytest.skip(f"for a machine with {hopper_shim.COMPILER} and no GPU")
    with hopper_shim.hopper_on_cpu(request.node.callspec.params.get("sms", 4)):
        yield "native"
