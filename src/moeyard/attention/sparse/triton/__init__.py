"""The portable kernels of `sparse_mla`."""
