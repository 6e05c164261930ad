"""Dispatch and combine in C++, from one source for CUDA and HIP."""
