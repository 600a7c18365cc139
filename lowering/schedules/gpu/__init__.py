"""Schedules for a GPU."""
