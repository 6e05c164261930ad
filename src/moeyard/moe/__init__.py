"""Routing, the activation and the MoE layer, composed from the ops."""
