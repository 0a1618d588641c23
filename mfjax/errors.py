"""What mfjax raises and warns."""

import importlib
from typing import Any


class TooLargeError(ValueError):
    """A job was refused before it began, because it would not fit in memory or finish.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> try:
        ...     mf.infer(mf.Ising(np.zeros(50), np.ones((50, 50))), mf.Exact())
        ... except mf.TooLargeError as error:
        ...     print(str(error)[:35])
        Exact would add up about 2^50 terms
    """


class ConvergenceWarning(RuntimeWarning):
    """Inference or a fit failed, on some members of a batch or on all.

    Examples:
        >>> import warnings
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
        ...     print(mf.infer(model, mf.TAP(), max_steps=1).converged)
        False
    """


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
