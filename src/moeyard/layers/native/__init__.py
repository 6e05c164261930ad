"""The C++ kernels that lie between a layer's products."""
