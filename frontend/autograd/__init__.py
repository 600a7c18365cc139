"""Splitting a graph into a forward and a backward one, and joining both to autograd."""
