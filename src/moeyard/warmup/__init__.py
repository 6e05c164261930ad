"""Compiles a model's kernels before it serves. docs/warmup.md describes the options."""

from moeyard.runtime.strict import ColdKernelError, strict
from moeyard.warmup.api import Report, warmup

__all__ = ["ColdKernelError", "Report", "strict", "warmup"]
