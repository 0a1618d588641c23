"""What mfjax raises and warns."""

import importlib
from typing import Any


class TooLargeError(ValueError):
    """A job was refused before it began, because it would not fit in memory or finish."""


class ConvergenceWarning(RuntimeWarning):
    """Inference failed on some members of a batch."""


class UnsupportedError(ValueError):
    """A model lacks what a method needs, which is the argument."""

    def __str__(self) -> str:
        return f"This needs {self.args[0]}."


def optional(library: str, need: str) -> Any:
    """Import a library that the core does without."""
    try:
        return importlib.import_module(library)
    except ImportError:
        raise ImportError(
            f"{need} needs {library}. Install it with `pip install {library}`."
        ) from None
