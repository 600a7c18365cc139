"""The graph dialect: what is computed, on whole tensors."""
