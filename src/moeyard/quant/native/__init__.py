"""The C++ kernels of `quantize`."""
