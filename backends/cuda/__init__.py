"""PTX for NVIDIA GPUs, and running it."""
