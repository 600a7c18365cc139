"""What torch's traced values become: symbolic sizes, strides and buffers."""
