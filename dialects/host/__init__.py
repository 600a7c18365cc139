"""The host dialect: buffers, launches and calls of ATen, in the order that they run."""
