"""What several test folders share."""

import os

# Eager is the reference. In torch 2.13, oneDNN's 16-bit convolutions for newer processors can crash,
# and with AMX they can make NaN of finite numbers.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
