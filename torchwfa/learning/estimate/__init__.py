"""Judge a policy from the log that it was learned from."""
