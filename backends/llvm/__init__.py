"""LLVM emission that the CPU and the GPU share."""
