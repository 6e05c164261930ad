import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from moeyard.runtime import memo

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it is set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from moeyard.runtime import triton_hooks

    triton_hooks.install()  # some tests launch a kernel without choosing a backend

# For the programs that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("support"))))
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    has_hopper = HAS_GPU and torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip
    for item in items:
        if item.get_closest_marker("vllm") and not importlib.util.find_spec("vllm"):
            item.add_marker(pytest.mark.skip(reason="needs vLLM; run `make test-vllm`"))
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)
            if not has_hopper:
                item.add_marker(pytest.mark.skip(reason="needs an sm_90 GPU"))
        elif item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans():
    """A plan from another test would skip the host code that this one patches."""
    memo.forget()


@pytest.fixture
def fp8_with_few_heads(monkeypatch):
    """A small attention block then holds a block-fp8 `kv_up` as a large one does."""
    monkeypatch.setattr("moeyard.layers.attention._MOST_16_BIT_HEADS", 0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=["torch", "triton", pytest.param("native", marks=pytest.mark.hopper)])
def backend(request):
    """Each backend in turn. Without a GPU, Triton is interpreted."""
    return request.param
