"""Compiling a module: the driver, its worker processes, and dumps of what it made."""
