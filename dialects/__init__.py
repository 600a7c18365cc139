"""The IR: a small SSA core, and the dialects built on it."""
