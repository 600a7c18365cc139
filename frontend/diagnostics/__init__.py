"""Reproducers for crashes, and the hooks through which reports see each graph."""
