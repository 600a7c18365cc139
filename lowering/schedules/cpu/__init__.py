"""Schedules for a CPU."""
