"""The loop dialect: iteration spaces with scalar bodies, and which of them share a kernel."""
