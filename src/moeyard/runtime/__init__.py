"""Device facts, backends, settings, and the compiler and launcher for C++ kernels."""
