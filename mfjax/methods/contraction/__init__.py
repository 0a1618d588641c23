"""Sum a network of tables exactly, by joining them two at a time."""
