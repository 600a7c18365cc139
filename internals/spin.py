"""Keeping a GPU busy without touching its memory."""

import torch


def spin(cycles: int) -> None:
    """Queues a kernel that waits for this many clock cycles."""
    torch.cuda._sleep(cycles)
