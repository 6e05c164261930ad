"""The Triton kernels that lie between a layer's products."""
