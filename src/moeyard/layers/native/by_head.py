"""Launches `by_head.cuh`."""

from pathlib import Path

import torch

from moeyard.formats.encode import allocate_quantized
from moeyard.layers.native.head_product import WIDE_BLOCK, head_product
from moeyard.matmul.api import Activations
from moeyard.matmul.weight import Weight
from moeyard.moe.native.rows import quantizing
from moeyard.moe.spec import data_and_scales
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.plan import Geometry, Plan


def launch(plan: Plan, a: torch.Tensor, w: Weight, format: str | None) -> Activations:
    """The result is in `format` where the kernel can quantize to that, and otherwise plain."""
    shape = len(a), w.shape[0] * w.shape[1]
    quantizes = format == "fp8_group" and w.shape[1] % WIDE_BLOCK == 0
    out = allocate_quantized(shape, "fp8_group", plan.empty) if quantizes else plan.empty(shape, a.dtype)
    data, scales = data_and_scales(out)
    product = head_product(plan, a, w, wide=quantizes)
    path = Path(__file__).with_suffix(".cuh")
    source = KernelSource.of(path, "gemm_by_head", **product.constants, QUANTIZE=quantizing(a, out))
    geometry = Geometry((product.blocks,), product.threads, product.shared_bytes, overlap=True)
    plan.launch(source, product.params | {"out": data, "scales": scales}, geometry)
    return out
