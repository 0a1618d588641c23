"""What mfjax raises and warns."""


class TooLargeError(ValueError):
    """A job was refused before it began, because it would not fit in memory or finish."""


class ConvergenceWarning(RuntimeWarning):
    """Inference failed on some members of a batch."""
