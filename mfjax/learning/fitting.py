"""The best Ising or Potts model of a table, with nothing to tune."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from mfjax.arrays import standard_promotion
from mfjax.errors import TooLargeError
from mfjax.failures import warn
from mfjax.interactions.dense_tables import as_pairs
from mfjax.learning.data import Table, as_table, as_weights
from mfjax.learning.frequencies import require_room
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.repeats import Counted
from mfjax.learning.report import Fit, StandardErrors
from mfjax.learning.stages import MATCHED_PENALTY, SLIGHT, Estimate, Loss, pipeline
from mfjax.learning.uncertainty import Fitted, standard_errors
from mfjax.learning.weighted_rows import WeightedRows
from mfjax.methods.exact.method import Exact
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts
from mfjax.progress import progress_bar
from mfjax.structure.layout import row_layout
from mfjax.variables.categorical import Categorical
from mfjax.variables.spins import Spins

STAGES = ("exact", "mean-field", "pseudolikelihood", "moments")
MAX_EXACT, MAX_COLUMNS = 20, 10_000
MAX_EXACT_STATES, MAX_MATCHED_STATES = 2**16, 256  # of a Potts model: joint, and single
WELL_ATTESTED = 20  # rows in each state of a column, after which no others are expected


@standard_promotion()
def fit(
    data: Any,
    *,
    penalty: float | None = None,
    l1: bool = False,
    sparse: bool = False,
    weights: ArrayLike | None = None,
    stage: str | None = None,
    categorical: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Fit an Ising model to rows of 0/1, ±1 or booleans, or a Potts model to categories.

    On small tables this is exact maximum likelihood. Past that, a mean field start is refined by
    the pseudolikelihood, and then moved until the model's samples agree with the data.

    Args:
        data: An array (rows, N), a list of rows, a data frame or a `Table`. NaN is missing.
        penalty: The weight of Σ_{i<j} ½ w_ij² against the mean log-likelihood of a row. By default
            it is chosen on held-out rows.
        l1: Penalise Σ |w_ij| instead, which sets many couplings to 0.
        sparse: Choose the pairs to couple by the extended BIC, and fit those without shrinkage. By
            default this ends with "exact" or "pseudolikelihood".
        weights: How often each row counts, (rows,): the same as that many copies of it.
        stage: End with "exact", "mean-field", "pseudolikelihood" or "moments", whatever the size.
        categorical: Whether the values are categories. By default they are, if they plainly are
            not binary. Whole numbers from 0 to 63 are taken as the states themselves.
        seed: For the folds and the chains.
        progress: Whether to show a bar, on a terminal.

    Returns:
        A `Fit`, with the model, its standard errors and its edges.

    Examples:
        >>> import mfjax as mf
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> found = mf.fit(data, penalty=0)
        >>> found.stages, round(float(found.model.w[0, 1]), 3)
        (('exact',), 0.448)
    """
    table = as_table(data, categorical, weights)
    weights = as_weights(weights, len(table.values))
    counted = Counted.of(table.values, weights)
    _check(table, counted, penalty, stage, l1, sparse)
    h, varies = _independent(table, counted)
    report: dict[str, Any] = {}
    w, fitted = np.zeros((h.size, h.size)), None
    entries = np.repeat(varies, h.shape[1])
    if varies.any():
        varying = counted if varies.all() else counted._replace(rows=counted.rows[:, varies])
        stage = stage or _usual_stage(h[varies], sparse)
        loss = Loss(stage == "exact", bool(l1), bool(sparse))
        with jax.enable_x64(loss.exact), progress_bar("Fitting", None, progress):
            fitted, report = _fit(varying, h[varies], stage, penalty, loss, seed)
        h.ravel()[entries], w[np.ix_(entries, entries)] = fitted.model.h, fitted.model.w
    if not np.isfinite(w).all():
        raise ValueError(
            "The couplings are infinite, as they are when a column copies others or there are too "
            "few rows. Raise the penalty, or omit it to have it chosen."
        )
    dtype = np.float32 if getattr(data, "dtype", None) == np.float32 else float
    arrays = _shaped(h.astype(dtype), w.astype(dtype))
    found = Fit(
        Ising(*arrays, names=table.names)
        if table.labels is None
        else Potts(*arrays, names=table.names, labels=table.labels),
        rows=int(np.count_nonzero(weights)),
        missing=int(np.isnan(table.values)[weights > 0].sum()),
        constant=tuple(map(table.name, np.flatnonzero(~varies).tolist())),
        _errors=partial(_errors, fitted, entries.reshape(h.shape)),
        **report,
    )
    if not found.converged:
        warn(f"{disagreement(found)} Raise the penalty, which makes the model easier to sample.")
    return found


def _shaped(h: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (h[:, 0], w) if h.shape[1] == 1 else (h, as_pairs(w, h.shape[1]))


def _errors(fitted: Fitted | None, entries: Bool[np.ndarray, "n q"]) -> StandardErrors:
    own = np.kron(np.eye(len(entries)), np.ones((entries.shape[1],) * 2))
    h, w = np.full(entries.shape, np.inf), np.where(own, 0, np.inf)
    if fitted is not None:
        h[entries], w[np.ix_(entries.ravel(), entries.ravel())] = standard_errors(fitted)
    return StandardErrors(*_shaped(h, w))


def disagreement(found: Fit) -> str:
    if found.stranded:
        return f"The model has a runaway state, in which {found.stranded:.1%} of the chains stayed."
    return f"The model's samples are off the data by {found.mean_error:.3f} in mean probability."


def _independent(table: Table, data: Counted) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's fields without couplings, of which a spin has one; and which vary.

    Each state counts half a row more, which keeps the field of a constant column finite.
    """
    allowed = table.allowed
    states = (-1, 1) if allowed is None else range(allowed.shape[1])
    counts = np.stack([np.einsum("r,ri->i", data.counts, data.rows == s) for s in states], axis=1)
    logs, varies = np.log(counts + 0.5), np.count_nonzero(counts, axis=1) > 1
    if allowed is None:
        return np.diff(logs) / 2, varies
    # A state that only other columns have may yet occur, unless this one has no rare states at all.
    settled = varies & (counts.min(axis=1, where=counts > 0, initial=np.inf) >= WELL_ATTESTED)
    allowed &= (counts > 0) | ~settled[:, None]
    return np.where(allowed, logs, -np.inf), varies


def _usual_stage(h: np.ndarray, sparse: bool) -> str:
    columns, states = h.shape
    if columns <= MAX_EXACT if states == 1 else states**columns <= MAX_EXACT_STATES:
        return "exact"
    is_matched = not sparse and (states == 1 or h.size <= MAX_MATCHED_STATES)
    return "moments" if is_matched else "pseudolikelihood"


def _check(
    table: Table, data: Counted, penalty: float | None, stage: str | None, l1: bool, sparse: bool
) -> None:
    columns = data.rows.shape[1]
    if table.allowed is not None:
        require_room(columns, table.allowed.shape[1], np.float32, matrices=40)
        if l1:
            raise ValueError(
                "The L1 penalty is for binary data. For categories, fit with sparse=True."
            )
    if sparse and (l1 or stage == "mean-field"):
        raise ValueError("A sparse fit has no shrinkage. Leave out l1 and the mean-field stage.")
    if stage not in (None, *STAGES):
        raise ValueError(f"There is no stage {stage!r}. Choose from {', '.join(STAGES)}.")
    if penalty is not None and not 0 <= penalty < math.inf:
        raise ValueError(
            f"penalty must be a number from 0 up, not {penalty}. Omit it to have it chosen."
        )
    if stage == "mean-field" and (penalty or 0) > 1:
        raise ValueError(f"At this stage the penalty is a shrinkage from 0 to 1, not {penalty}.")
    if data.counts.sum() < 2:
        raise ValueError(
            "The data has a single row, which shows no variation. Give two rows or more."
        )
    if (empty := np.isnan(data.rows).all(axis=0)).any():
        raise ValueError(
            f"Column {table.name(int(empty.argmax()))!r} has no values at all. Drop it."
        )
    if columns > MAX_COLUMNS:
        raise TooLargeError(
            f"The data has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that samples are rows, or choose some of the columns."
        )


def _fit(
    rows: Counted, h: np.ndarray, last: str, penalty: float | None, loss: Loss, seed: int
) -> tuple[Fitted, dict[str, Any]]:
    variables = Spins(len(h)) if h.shape[1] == 1 else Categorical(row_layout(*h.shape))
    start = Pairwise(variables, h.ravel(), np.zeros((h.size, h.size)))  # type: ignore[arg-type]
    estimate = Estimate(start, SLIGHT / rows.counts.sum() if penalty is None else penalty)
    if loss.exact:
        Exact().check(start.outline)
    data = WeightedRows(rows, start, seed)
    for stage in pipeline(last, penalty is None, loss.sparse):
        estimate = stage(estimate, data, loss)
    names = (last,) if loss.exact else STAGES[1 + loss.sparse : STAGES.index(last) + 1]
    report = {"stages": ("selection",) * loss.sparse + names, "penalty": float(estimate.penalty)}
    report |= estimate.agreement._asdict() if estimate.agreement else {}
    ridge = 0 if loss.l1 else estimate.penalty * (MATCHED_PENALTY if last == "moments" else 1)
    fitted = Fitted(jax.device_get(estimate.model), rows, last, ridge, loss.l1 or loss.sparse, seed)
    return fitted, report | {"held_out_score": estimate.held_out_score}
