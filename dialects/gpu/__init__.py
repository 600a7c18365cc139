"""The GPU dialect: what a GPU adds to tiles. Shared memory, asynchronous copies, warps and barriers."""
