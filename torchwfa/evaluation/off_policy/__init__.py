"""What a log says that a policy is worth: doubly robust off-policy evaluation, and its checks."""
