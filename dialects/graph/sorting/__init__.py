"""Sorting: its two ops, and the pass that builds the general one from the other."""
