"""Evidence in files: by number as UAI has it, or by name in JSON or a table."""

import json
from os import PathLike
from pathlib import Path

import numpy as np
from jaxtyping import Float

from mfjax.io.delimited import read_sheet
from mfjax.io.files import naming, read_whole
from mfjax.io.uai_queries import blank_evidence, read_evidence
from mfjax.models.base import Model


def load_evidence(path: str | PathLike, model: Model) -> Float[np.ndarray, "*samples n"]:
    """Read evidence for a model.

    Args:
        path: A .json holds an object from names to states, or a list of them. A .csv or .tsv has
            the names in its header. Any other file is UAI evidence.
        model: Whose variables and states the file names.

    Returns:
        Values in the model's coding, with NaN where nothing is observed: (N,) for one sample, and
        (samples, N) for several.

    Examples:
        >>> import mfjax as mf
        >>> mf.load_evidence("examples/wet.json", mf.load("examples/sprinkler.bif")).tolist()
        [nan, nan, nan, 1.0]
    """
    path = Path(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with naming(path):
        read = {".json": _from_json, ".csv": _from_table, ".tsv": _from_table}.get(suffix)
        values = (read or read_evidence)(path, model)
    return values[0] if values.shape[:-1] == (1,) else values


def _from_json(path: Path, model: Model) -> Float[np.ndarray, "samples n"]:
    try:
        given = json.loads(read_whole(path), object_pairs_hook=_Columns)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f'it is not JSON ({error}). Write {{"name": "state"}}.') from None
    samples = given if isinstance(given, list) else [given]
    pairs = (pair for sample in samples for pair in getattr(sample, "pairs", [("", [])]))
    if not samples or any(isinstance(state, list | _Columns) for _, state in pairs):
        raise ValueError('it must hold {"name": "state"}, or a list of such objects. Write it so.')
    values = blank_evidence(len(samples), model)
    for row, sample in zip(values, samples):
        row[:] = model.naming.evidence(sample, model.state_counts)
    return values


def _from_table(path: Path, model: Model) -> Float[np.ndarray, "samples n"]:
    names, cells, *_ = read_sheet(read_whole(path), None, True)
    values = blank_evidence(len(cells), model)
    # pandas and R write the row labels as a first column with no name.
    columns = list(zip(names, cells.T))[not names[0] and len(names) > 1 :]
    values[:] = model.naming.evidence(_Columns(columns), model.state_counts)
    return values


class _Columns:
    """Unlike a dictionary, this keeps a name that is given twice, to be refused."""

    def __init__(self, pairs: list) -> None:
        self.pairs = pairs

    def items(self) -> list:
        return self.pairs
