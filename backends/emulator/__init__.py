"""A GPU on NumPy, which reports races, deadlocks and stray accesses."""
