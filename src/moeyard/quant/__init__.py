"""Quantizing tensors to the MX formats and to row-scaled fp8."""
