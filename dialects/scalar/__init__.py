"""Arithmetic on elements. The same ops serve tensors, loop bodies and tiles."""
