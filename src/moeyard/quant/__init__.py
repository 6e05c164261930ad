"""Quantizing tensors to the number formats."""
