"""Rounds a linear layer's weight to each format, and shows what that saves and what it costs."""

import torch

import moeyard as my

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
linear = torch.nn.Linear(1024, 512, dtype=torch.bfloat16, device=device).requires_grad_(False)
x = torch.randn(16, 1024, dtype=torch.bfloat16, device=device)
exact = linear(x).float()

for format in ("mxfp4", "mxfp8", "fp8_row"):
    weight = my.pack_weight(my.quantize(linear.weight, format))  # once, while loading
    y = my.gemm(x, weight, bias=linear.bias)
    error = (y - exact).norm() / exact.norm()
    print(f"{format}: {weight.nbytes / linear.weight.nbytes:.0%} of the bytes, {error:.1%} error")
    assert error < 0.2
