"""The Triton kernels of `quantize`."""
