import shutil

import pytest
import torch
from cuda_shim import COMPILER, h100_on_cpu


@pytest.fixture
def native():
    """The native backend: on Hopper if there is a GPU, and otherwise on the CPU, a thread at a time."""
    if torch.cuda.is_available():
        if torch.cuda.get_device_capability() != (9, 0) or torch.version.hip:
            pytest.skip("needs an sm_90 GPU, or none")
        yield "native"
    elif shutil.which(COMPILER):
        with h100_on_cpu():
            yield "native"
    else:
        pytest.skip(f"needs {COMPILER}")


@pytest.fixture(params=["torch", "triton", "native"])
def backend(request):
    return request.getfixturevalue("native") if request.param == "native" else request.param
