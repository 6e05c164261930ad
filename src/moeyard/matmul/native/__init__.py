"""The GEMM for Hopper. docs/gemm.md describes its design."""
