"""Fusion: which nests share a kernel."""
