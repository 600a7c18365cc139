"""`stepwell opt`: reading IR from a file, and transforming, checking, running or timing it."""
