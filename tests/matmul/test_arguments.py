import pytest
import torch

import moeyard as my
from moeyard.runtime.backends import BackendError

A = torch.ones(4, 64, dtype=torch.bfloat16)
W = my.pack_weight(my.quantize(torch.ones(8, 64), "mxfp4", backend="torch"))
EXPERTS = my.pack_weight(my.quantize(torch.ones(2, 8, 64), "mxfp4", backend="torch"))
OFFSETS = torch.tensor([0, 1, 4])

BAD_CALLS = {
    "a has dtype torch.float32": lambda: my.gemm(A.float(), W),
    r"a has shape \[4, 32\]; expected \[M, 64\]": lambda: my.gemm(A[:, :32], W),
    r"a has shape \[4, 96\]": lambda: my.gemm(my.quantize(torch.ones(4, 96), "mxfp4"), W),
    "a is on meta": lambda: my.gemm(A.to("meta"), W),
    "a is a list": lambda: my.gemm([1.0], W),
    "a has 16777217 rows": lambda: my.gemm(A[:1].expand(2**24 + 1, 64), W),
    "w is a QuantizedTensor": lambda: my.gemm(A, W.unpack()),
    r"w has shape \[2, 8, 64\]": lambda: my.gemm(A, EXPERTS),
    r"bias has shape \[7\]": lambda: my.gemm(A, W, bias=torch.ones(7)),
    "out_dtype is torch.int8": lambda: my.gemm(A, W, out_dtype=torch.int8),
    r"out has shape \[4, 9\]": lambda: my.gemm(A, W, out=torch.empty(4, 9)),
    "out has dtype": lambda: my.gemm(A, W, out=torch.empty(4, 8), out_dtype=torch.float16),
    "out has strides": lambda: my.gemm(A, W, out=torch.empty(8, 4).T),
    "backend is 'cuda'": lambda: my.gemm(A, W, backend="cuda"),
    "config is a int": lambda: my.gemm(A, W, config=3),
    "exactly one of offsets and counts": lambda: my.grouped_gemm(A, EXPERTS),
    r"offsets has shape \[2\]; expected \[3\]": lambda: my.grouped_gemm(A, EXPERTS, offsets=OFFSETS[1:]),
    "offsets has dtype": lambda: my.grouped_gemm(A, EXPERTS, offsets=OFFSETS.float()),
    r"expected \[2, capacity, 64\]": lambda: my.grouped_gemm(A, EXPERTS, counts=OFFSETS[1:]),
    "expected_rows is -1": lambda: my.grouped_gemm(A, EXPERTS, offsets=OFFSETS, expected_rows=-1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_the_error_names_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


def test_a_named_backend_runs_or_says_why_not():
    with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
        my.gemm(A, W, backend="native")


def test_a_retired_config_warns_and_falls_back(device):
    with pytest.warns(RuntimeWarning, match="retired"):
        out = my.gemm(A.to(device), W.to(device), config="triton:no=such")
    assert (out == 64).all()


def test_a_config_of_a_backend_that_is_off_is_passed_over(monkeypatch):
    monkeypatch.setenv("MOEYARD_DISABLE", "triton")
    assert (my.gemm(A, W, config="triton:no=such") == 64).all()


def test_inputs_that_need_gradients_are_taken():
    out = my.gemm(A.clone().requires_grad_(), W, bias=torch.ones(8, requires_grad=True))
    assert (out == 65).all() and not out.requires_grad
