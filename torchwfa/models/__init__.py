"""The learned process: one `Model`, its emissions, and the `Operators` that planners read."""
