"""Number formats and quantized tensors, in plain torch."""
