"""The automaton as a layer, its parametrisations, and its value."""
