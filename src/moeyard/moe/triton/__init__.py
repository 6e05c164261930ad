"""The layer's kernels in Triton. `stages.py` describes each function."""

from moeyard.moe.triton.activation import swiglu
from moeyard.moe.triton.routing import route
from moeyard.moe.triton.sorting import sort_by_expert
from moeyard.moe.triton.summing import weighted_sum

__all__ = ["route", "sort_by_expert", "swiglu", "weighted_sum"]
