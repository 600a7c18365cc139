"""Building blocks of models, named or drawn from a seed, timed beside their peers and their floor."""
