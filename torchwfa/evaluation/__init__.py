"""What a policy earns, in a simulator or in a model."""
