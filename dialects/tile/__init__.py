"""The tile dialect: one block of a kernel, as loops over tiles. The CPU and the GPU share it."""
