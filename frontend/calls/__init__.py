"""What runs on every call of a compiled graph."""
