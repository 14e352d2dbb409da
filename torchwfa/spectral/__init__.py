"""Algorithm 1: from counts of windows, through an SVD, to an automaton."""
