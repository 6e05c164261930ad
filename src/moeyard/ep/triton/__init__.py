"""Dispatch and combine in Triton."""
