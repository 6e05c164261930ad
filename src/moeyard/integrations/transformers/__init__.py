"""Hugging Face MoE and MLA models on our kernels."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("transformers is not installed; run: pip install transformers")

from moeyard.integrations.transformers.loading import load
from moeyard.integrations.transformers.patching import patch

__all__ = ["load", "patch"]
