"""Fill in what is missing from rows of data."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mfjax.cells import OTHER, number_in
from mfjax.inference import infer
from mfjax.learning.data import Table, as_table
from mfjax.methods.compatibility import check_types
from mfjax.methods.exact.method import Exact
from mfjax.models.base import Model
from mfjax.naming import is_by_name
from mfjax.sampling import sample

CHAINS, SWEEPS = 128, 40
EXACTNESS = 16  # times the chains' work, that an exact answer is worth
MAX_DRAWN = 2**24  # values at a time


def impute(model: Model, data: Any) -> Any:
    """Set each missing value to its likeliest state, given the rest of its row.

    Args:
        model: One model, such as that of `fit` or `train`.
        data: An array (rows, N), a data frame or a `Table`, coded in any way that `fit` takes.

    Returns:
        A copy of `data` without gaps, of the same kind and in the same coding.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> mf.impute(model, [[0, np.nan], [np.nan, 1]]).tolist()
        [[0.0, 0.0], [1.0, 1.0]]
    """
    check_types(model, None)
    if model.batch_shape:
        raise ValueError(f"Values are imputed by one model, not by {model!r}. Choose a member.")
    if isinstance(data, Table):
        has_other_names = data.names and model.names and data.names != model.names
        if has_other_names or data.labels != model.labels:
            raise ValueError(
                "This table has other columns or categories than the model's. Pass a data frame, "
                "which is matched by name."
            )
        is_spins = data.labels is None
        filled = likeliest(model, (data.values + 1) / 2 if is_spins else data.values)
        return data._replace(values=(2 * filled - 1 if is_spins else filled).astype(np.float32))

    is_frame, given = hasattr(data, "iloc"), np.ma.asarray(data)
    is_text = given.dtype.kind not in "biuf"
    cells = np.ma.filled(given.astype(object if is_text else np.result_type(given, "f")), np.nan)
    if is_frame and model.names and is_by_name(data, model.naming, model.visible_size):
        places = list(map(model.naming.place, data.columns))
    elif cells.shape[1:] == (model.visible_size,):
        places = list(range(model.visible_size))
    else:
        raise ValueError(f"data has shape {cells.shape}. Give it (rows, {model.visible_size}).")
    states = _numbered(model, cells, places)
    rows = np.full((len(cells), model.visible_size), np.nan)
    rows[:, places] = states
    result: Any = data.copy() if is_frame else cells
    found = likeliest(model, rows)[:, places]
    usual = _spellings(cells.ravel(), states.ravel()) if _is_binary(model) else {}
    for column in np.flatnonzero(np.isnan(states).any(axis=0)).tolist():
        own, gaps = cells[:, column], np.isnan(states[:, column])
        words = _words(model, places[column], own) | usual | _spellings(own, states[:, column])
        values = [words[state] for state in found[gaps, column]]
        if is_frame:
            result.iloc[gaps, column] = values
        else:
            result[gaps, column] = values
    return result


def likeliest(model: Model, states: Float[np.ndarray, "rows n"]) -> Float[np.ndarray, "rows n"]:
    """Fill the gaps in rows of numbered states."""
    gaps, filled = np.isnan(states).any(axis=1), states.copy()
    if gaps.any():
        probs = posterior(model, model.variables.coded(states[gaps]))[:, : states.shape[1]]
        if np.isnan(probs).any():
            row = np.flatnonzero(gaps)[np.isnan(probs).any(axis=(1, 2)).argmax()]
            raise ValueError(f"Row {row} is impossible under the model. Correct it, or drop it.")
        filled[gaps] = np.where(np.isnan(states[gaps]), probs.argmax(axis=2), states[gaps])
    return filled


def posterior(model: Model, rows: Float[np.ndarray, "rows n"]) -> Float[np.ndarray, "rows all k"]:
    """Return the marginals of all the variables, given each row in the model's coding."""
    evidence = model.with_hidden(rows)
    if Exact().fits(
        model.outline, EXACTNESS * CHAINS * SWEEPS * model.outline.couplings.sweep_work
    ):
        return np.asarray(infer(model, Exact(), evidence).marginals)
    starts, codes = np.full((CHAINS, model.size), np.nan), np.arange(model.state_counts.max())

    def marginals(some: np.ndarray) -> np.ndarray:
        drawn = np.asarray(sample(jax.random.key(0), model, CHAINS, some, starts, SWEEPS))
        shares = [(drawn == code).mean(axis=1) for code in model.variables.coded(codes)]
        return np.stack(shares, axis=2) + 0 * drawn[:, 0, :, None]  # NaN where the draws are

    pieces = np.array_split(evidence, min(len(rows), 1 + evidence.size * CHAINS // MAX_DRAWN))
    return np.concatenate(list(map(marginals, pieces)))


def _is_binary(model: Model) -> bool:
    return model.labels is None and model.state_counts.max() == 2


def _numbered(model: Model, cells: np.ndarray, places: list[int]) -> Float[np.ndarray, "rows n"]:
    if _is_binary(model):
        return (as_table(cells, categorical=False).values + 1) / 2
    naming = replace(model.naming, names=None)
    return naming.evidence(dict(zip(places, cells.T)), model.state_counts)[:, places]


def _spellings(cells: np.ndarray, states: np.ndarray) -> dict[float, Any]:
    """Return how the data writes each state that it has."""
    found, firsts = np.unique(states, return_index=True)
    return dict(zip(found.tolist(), cells[firsts]))


def _words(model: Model, place: int, cells: np.ndarray) -> dict[float, Any]:
    """Return how the model writes each state: in numbers, if the column has no text."""
    words = model.naming.states(place, int(model.state_counts[place]))
    numbers = {state: number_in(word) for state, word in words.items()}
    has_words = OTHER in numbers.values()
    if any(isinstance(cell, str) for cell in cells) or has_words and cells.dtype == object:
        return {state: str(word) for state, word in words.items()}
    return {state: state if has_words else number for state, number in numbers.items()}
