"""Running a host program, on any device."""
