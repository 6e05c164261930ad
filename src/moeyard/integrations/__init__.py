"""Our kernels inside other libraries' models."""
