"""The Hopper kernels of `sparse_mla`."""
