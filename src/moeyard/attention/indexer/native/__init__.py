"""The C++ kernels of the indexer, for Hopper, and their launches."""
