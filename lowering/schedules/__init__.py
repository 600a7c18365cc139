"""Choosing a schedule for each kernel, from its size hints and a model of the machine."""
