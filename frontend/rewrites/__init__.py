"""Changes to a graph before and while AOTAutograd traces it."""
