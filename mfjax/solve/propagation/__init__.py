"""Find a fixed point of messages: by plain steps, and by costlier schemes once those stall."""
