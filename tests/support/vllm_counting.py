"""A worker extension that notes each call of our decoder layer, to show which steps took it."""

import torch

from moeyard import DecoderLayer
from moeyard.integrations.vllm.wrapping import around

_calls = []


@around(DecoderLayer, "forward")
def _noting(original, layer, x, residual, *args, **kwargs):
    is_captured = residual.is_cuda and torch.cuda.is_current_stream_capturing()
    _calls.append({"tokens": len(residual), "is_captured": is_captured})
    return original(layer, x, residual, *args, **kwargs)


class Counting:
    def decoder_layer_calls(self):
        return _calls
