"""The layer's kernels in C++. `stages.py` describes each function."""

from moeyard.moe.native.activation import swiglu
from moeyard.moe.native.routing import route
from moeyard.moe.native.sorting import sort_by_expert
from moeyard.moe.native.summing import weighted_sum

__all__ = ["route", "sort_by_expert", "swiglu", "weighted_sum"]
