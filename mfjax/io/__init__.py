"""Models in files, by suffix: one module for each format."""

from os import PathLike
from pathlib import Path
from types import ModuleType

from mfjax.io import fg, npz, uai
from mfjax.io.files import naming, replacing
from mfjax.models.base import Model

FORMATS = {".npz": npz, ".uai": uai, ".uai.gz": uai, ".fg": fg, ".fg.gz": fg}


def load(path: str | PathLike) -> Model:
    """Read a model from .npz, .uai or .fg; the last two may be gzipped.

    A UAI file that is binary, pairwise and free of zeros gives a `SparseIsing`, whose spin -1 is
    the file's state 0. Any other UAI or .fg file gives a `FactorGraph`.
    """
    path = Path(path)
    read = format_of(path).read
    with naming(path):
        return read(path)


def save(model: Model, path: str | PathLike) -> None:
    """Write a model in the format of the suffix. A file is replaced whole or not at all."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model, not {type(model).__name__}. Call save(model, path).")
    path = Path(path)
    write = format_of(path).write
    with naming(path), replacing(path) as file:
        write(model, file)


def format_of(path: Path) -> ModuleType:
    for suffix, module in FORMATS.items():
        if path.name.lower().endswith(suffix):
            return module
    raise ValueError(f"{path}: the suffix names no known format. Use one of {', '.join(FORMATS)}.")
