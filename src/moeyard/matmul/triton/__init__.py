"""The Triton backend of `gemm` and `grouped_gemm`."""
