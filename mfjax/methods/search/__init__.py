"""The most probable state of a model that is too large to solve exactly."""
