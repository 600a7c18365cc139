"""IR as text: reading it, choosing passes for it, and checking their output."""
