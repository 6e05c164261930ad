"""Thin adapters with the signatures of other libraries."""
