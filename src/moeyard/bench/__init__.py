"""Benchmarks: our kernels beside their peers and their floors."""
