"""Keeping compiled graphs, on disk and for each setting of the flags."""
