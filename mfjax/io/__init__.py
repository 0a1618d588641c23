"""Models in files, by suffix: one module for each format."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, NamedTuple

from mfjax.io import bif, fg, npz, uai
from mfjax.io.files import naming, replacing
from mfjax.io.kinds import MODEL, require_kind
from mfjax.models.base import Model


class Format(NamedTuple):
    read: Callable[[Path], Model]
    write: Callable[[Model, IO[bytes]], None]


TEXT = {
    ".uai": Format(uai.read, uai.write),
    ".lg": Format(partial(uai.read, logs=True), partial(uai.write, logs=True)),
    ".fg": Format(fg.read, fg.write),
    ".bif": Format(bif.read, bif.write),
}
FORMATS = {".npz": Format(npz.read, npz.write)} | TEXT | {f"{k}.gz": v for k, v in TEXT.items()}


def load(path: str | PathLike) -> Model:
    """Read a model.

    Args:
        path: An .npz, .uai, .LG, .fg or .bif file; all but the first may be gzipped.

    Returns:
        From an .npz, the model that was saved. A UAI file that is binary, pairwise and free of
        zeros gives a `SparseIsing`, whose spin -1 is the file's state 0. Any other text gives a
        `FactorGraph`, which from a .bif has names.

    Examples:
        >>> import mfjax as mf
        >>> mf.load("examples/sprinkler.bif").names
        ('Sky', 'Sprinkler', 'Rain', 'Grass')
    """
    path = Path(path)
    with naming(path):
        require_kind(path, MODEL)
    read = format_of(path).read
    with naming(path):
        return read(path)


def save(model: Model, path: str | PathLike) -> None:
    """Write a model. A file is replaced whole or not at all.

    Args:
        model: For an .npz, any of mfjax's own, or a batch. The text formats hold one.
        path: Its suffix names the format, as for `load`.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> mf.save(model, "pair.uai")
        >>> mf.load("pair.uai")
        SparseIsing(2 spins, 1 edges, float32)
    """
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model, not {type(model).__name__}. Call save(model, path).")
    path = Path(path)
    write = format_of(path).write
    with naming(path), replacing(path) as file:
        write(model, file)


def format_of(path: Path) -> Format:
    for suffix, known in FORMATS.items():
        if path.name.lower().endswith(suffix):
            return known
    raise ValueError(f"{path}: the suffix names no known format. Use one of {', '.join(FORMATS)}.")
