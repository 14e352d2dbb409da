"""Trajectories, and the strings of events that the automaton learns from."""
