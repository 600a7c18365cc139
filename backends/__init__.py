"""From the lowest IR to running code."""
