"""Methods that run another several times, as one batch, and combine the answers."""
