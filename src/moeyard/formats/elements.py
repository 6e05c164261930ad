"""The types of single numbers, with the codes by which C++ kernels know them."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    name: str
    code: int  # its value in `Element` of runtime/include/elements.cuh
    bits: int
    exponent_bits: int
    mantissa_bits: int
    largest: float
    dtype: torch.dtype  # of the tensors that we keep it in
    torch_dtype: torch.dtype  # torch's own for it, on which few of torch's operations may work

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def top_exponent(self) -> int:
        """The largest value lies between 2 ** this and twice that."""
        return math.frexp(self.largest)[1] - 1

    @property
    def least_exponent(self) -> int:
        """Every value is a multiple of 2 ** this."""
        return 1 - self.bias - self.mantissa_bits

    def __repr__(self) -> str:
        return self.name.upper()


def _of_torch(name: str, code: int, exponent_bits: int, mantissa_bits: int, dtype: torch.dtype) -> Element:
    facts = torch.finfo(dtype)
    return Element(name, code, facts.bits, exponent_bits, mantissa_bits, facts.max, dtype, dtype)


BF16 = _of_torch("bf16", 0, 8, 7, torch.bfloat16)
FP16 = _of_torch("fp16", 1, 5, 10, torch.float16)
FP32 = _of_torch("fp32", 2, 8, 23, torch.float32)
E2M1 = Element("e2m1", 3, 4, 2, 1, 6.0, torch.uint8, torch.float4_e2m1fn_x2)
E4M3 = _of_torch("e4m3", 4, 4, 3, torch.float8_e4m3fn)
E5M2 = _of_torch("e5m2", 5, 5, 2, torch.float8_e5m2)
E8M0 = Element("e8m0", 6, 8, 8, 0, 2.0**127, torch.uint8, torch.float8_e8m0fnu)
INT4 = Element("int4", 7, 4, 0, 3, 7.0, torch.uint8, torch.uint8)  # a code stands for itself minus INT4_ZERO
INT4_ZERO = 8

ELEMENTS = (BF16, FP16, FP32, E2M1, E4M3, E5M2, E8M0, INT4)
NO_ELEMENT = -1  # the code of a scale that is not there
DTYPE_CODES = {each.torch_dtype: each.code for each in ELEMENTS if each is not INT4}  # which has no dtype
