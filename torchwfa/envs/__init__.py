"""Known models, and a simulator for them."""
