"""The passes that fit a tile kernel to a CPU's vectors and caches."""
