"""Ways of acting: the `Policy` protocol, agents, controllers and exploration."""
