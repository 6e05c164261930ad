"""The Triton kernels of the indexer. Importing one of these modules imports Triton."""
