"""Stepwell, a compiler for PyTorch."""
