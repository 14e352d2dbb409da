"""From an automaton to an Agent."""
