"""From a loop kernel and its schedule to loops over tiles."""
