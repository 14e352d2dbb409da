"""From trajectories to an agent: choosing the states, fine-tuning, and `fit`."""
