"""The best Ising or Potts model of a table, with nothing to tune."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from mfjax.errors import ConvergenceWarning, TooLargeError
from mfjax.inference import infer
from mfjax.learning import convex, matching
from mfjax.learning.cases import FOLDS, Cases
from mfjax.learning.coordinates import Moments, Pairwise
from mfjax.learning.data import Table, as_table, as_weights
from mfjax.learning.frequencies import mean_field_potts, require_room
from mfjax.learning.inversion import invert
from mfjax.learning.statistics import layout_of
from mfjax.methods.exact.method import Exact
from mfjax.methods.plefka.method import Naive
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts
from mfjax.progress import progress_bar

STAGES = ("exact", "mean-field", "pseudolikelihood", "moments")
MOST_EXACT, MOST_COLUMNS = 20, 10_000
MOST_EXACT_STATES, MOST_MATCHED_STATES = 2**16, 256  # of a Potts model: joint, and single
START_SHRINKAGE = 0.4
SHRINKAGES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
PENALTIES = tuple(10 ** np.arange(1, -6.1, -0.5))
# Gains in nats a row at which a minimisation ends.
ROUGH, FINE, EXACT_ROUGH, EXACT_FINE = 3e-4, 1e-4, 1e-6, 1e-14
# The rate and the steps of each round of moment matching.
ROUNDS = ((0.05, 1500), (0.02, 1500), (0.01, 3000))
AGREEMENT, DISAGREEMENT = 0.005, 0.02  # mean errors of the probabilities


@dataclass(frozen=True)
class Fit:
    """What `fit` found, and how.

    Attributes:
        model: An `Ising`, in which 0 and False are -1, or a `Potts`. It carries the columns' names.
        stages: What ran, in order.
        penalty: As given, or as chosen on held-out rows. For "mean-field", the shrinkage.
        held_out_score: The (pseudo-)log-likelihood a row that chose the penalty.
        mean_error: The mean distance in total variation between a column's marginal and the data's.
        pair_error: The same for pairs; for spins, of P(s_i = s_j). Both are None after a stage
            that draws no samples.
        rows: How many rows were used.
        missing: How many of their values were missing.
        constant: The columns that never vary, by name or index. They have no couplings.
    """

    model: Any
    stages: tuple[str, ...] = ()
    penalty: float = 0.0
    held_out_score: float | None = None
    mean_error: float | None = None
    pair_error: float | None = None
    rows: int = 0
    missing: int = 0
    constant: tuple[str | int, ...] = ()

    @property
    def converged(self) -> bool:
        """Whether the moments agree, if they were compared."""
        return self.mean_error is None or self.mean_error <= DISAGREEMENT


def fit(
    data: Any,
    *,
    penalty: float | None = None,
    l1: bool = False,
    weights: Any = None,
    stage: str | None = None,
    categorical: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Fit an Ising model to rows of 0/1, ±1 or booleans, or a Potts model to categories.

    On small tables this is exact maximum likelihood. Past that, a mean field start is refined by
    the pseudolikelihood, and then moved until the model's samples agree with the data.

    Args:
        data: An array, a list of rows or a data frame, with NaN for what is missing.
        penalty: The weight of Σ_{i<j} ½ w_ij² against the mean log-likelihood of a row. By default
            it is chosen on held-out rows.
        l1: Penalise Σ |w_ij| instead, which sets many couplings to 0.
        weights: How much each row counts.
        stage: End with "exact", "mean-field", "pseudolikelihood" or "moments", whatever the size.
        categorical: Whether the values are categories. By default they are, if they plainly are
            not binary. Whole numbers from 0 to 63 are taken as the states themselves.
        seed: For the folds and the chains.
        progress: Whether to show a bar, on a terminal.
    """
    table = as_table(data, categorical)
    weights = as_weights(weights, len(table.values))
    table = table._replace(values=table.values[weights > 0])
    _check(table, penalty, stage, l1)
    h, w, varies = _independent(table)
    found = Fit(None)
    if varies.any():
        varying = table.part(slice(None), varies)
        stage = stage or _usual_stage(varying)
        with jax.enable_x64(stage == "exact"), progress_bar("Fitting", None, progress):
            precision = np.float64 if stage == "exact" else np.float32
            found = _fit(Cases(varying, weights[weights > 0], precision, seed), stage, penalty, l1)
        h[varies], w[np.ix_(varies, varies)] = jax.device_get((found.model.h, found.model.w))
    if not found.converged:
        warnings.warn(
            f"The model's samples differ from the data by {found.mean_error:.3f} in the mean "
            "probability of a unit. Raise the penalty, or use a model with hidden units.",
            ConvergenceWarning,
            stacklevel=2,
        )
    dtype = np.float32 if getattr(data, "dtype", None) == np.float32 else float
    kind: Any = Ising if table.labels is None else partial(Potts, labels=table.labels)
    return replace(
        found,
        model=kind(h.astype(dtype), w.astype(dtype), names=table.names),
        rows=len(table.values),
        missing=int(np.isnan(table.values).sum()),
        constant=tuple(map(table.name, np.flatnonzero(~varies).tolist())),
    )


def _independent(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return h and w without couplings, and which columns vary.

    Each state counts half a row more, which keeps the field of a constant column finite.
    """
    allowed, n = table.allowed, table.values.shape[1]
    states = (-1, 1) if allowed is None else range(allowed.shape[1])
    counts = np.stack([(table.values == state).sum(axis=0) for state in states], axis=1)
    logs, varies = np.log(counts + 0.5), np.count_nonzero(counts, axis=1) > 1
    if allowed is None:
        return (logs[:, 1] - logs[:, 0]) / 2, np.zeros((n, n)), varies
    return np.where(allowed, logs, -np.inf), np.zeros((n, n, len(states), len(states))), varies


def _usual_stage(table: Table) -> str:
    if table.allowed is None:
        return "exact" if table.values.shape[1] <= MOST_EXACT else "moments"
    n, states = table.allowed.shape
    if states**n <= MOST_EXACT_STATES:
        return "exact"
    return "moments" if n * states <= MOST_MATCHED_STATES else "pseudolikelihood"


def _check(table: Table, penalty: float | None, stage: str | None, l1: bool) -> None:
    rows, columns = table.values.shape
    if table.allowed is not None:
        require_room(columns, table.allowed.shape[1], np.float32, matrices=40)
        if l1:
            raise ValueError("The L1 penalty is for binary data. Leave it out for categories.")
    if stage not in (None, *STAGES):
        raise ValueError(f"There is no stage {stage!r}. Choose from {', '.join(STAGES)}.")
    if penalty is not None and not 0 <= penalty < math.inf:
        raise ValueError(
            f"penalty must be a number from 0 up, not {penalty}. Omit it to have it chosen."
        )
    if rows < 2:
        raise ValueError(
            "The data has a single row, which shows no variation. Give two rows or more."
        )
    if (empty := np.isnan(table.values).all(axis=0)).any():
        raise ValueError(
            f"Column {table.name(int(empty.argmax()))!r} has no values at all. Drop it."
        )
    if columns > MOST_COLUMNS:
        raise TooLargeError(
            f"The data has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Check that samples are rows, or choose some of the columns."
        )


def _fit(cases: Cases, stage: str, penalty: float | None, l1: bool) -> Fit:
    exact = stage == "exact"
    rough, fine = (EXACT_ROUGH, EXACT_FINE) if exact else (ROUGH, FINE)

    def solve(start: Pairwise, shares: Any, penalty: float, tol: float = rough) -> Pairwise:
        if stage == "mean-field":
            return _mean_field(cases, shares, penalty)
        return convex.minimise(exact, l1, start, cases.rows, shares, float(penalty), tol)

    def complete(model: Pairwise, penalty: float) -> Pairwise:
        for _ in range(_imputations(cases)):
            cases.impute(model)
            model = solve(model, cases.shares, penalty)
        return model

    model, held_out_score = _mean_field(cases, cases.shares, START_SHRINKAGE), None
    if exact:
        Exact().check(model)
    if penalty is None:
        model = complete(
            model, START_SHRINKAGE if stage == "mean-field" else min(0.1, 10 / cases.count)
        )
        choices = SHRINKAGES if stage == "mean-field" else PENALTIES
        penalty, held_out_score, model = _choose(cases, exact, solve, choices, model)
        # All the rows weigh more against the penalty than a fold's did.
        penalty *= 1 if stage == "mean-field" else (1 - 1 / FOLDS) ** (0.5 if l1 else 1)
    model = solve(complete(model, penalty), cases.shares, penalty, fine)

    found = Fit(
        model,
        (stage,) if exact else STAGES[1 : STAGES.index(stage) + 1],
        float(penalty),
        held_out_score,
    )
    if stage in ("mean-field", "pseudolikelihood"):
        return found
    data = Moments.of(layout_of(model).of_rows(cases.rows), cases.shares)
    if exact:
        return _compared(found, _exact_moments(model), data)
    return _matched(found, cases, data, l1)


@jax.jit
def _exact_moments(model: Pairwise) -> Moments:
    mean, halves = layout_of(model).flat(jax.grad(lambda m: infer(m, Exact()).log_z)(model))
    return Moments(mean, 2 * halves)


def _mean_field(cases: Cases, shares: Any, shrinkage: float) -> Pairwise:
    if cases.allowed is not None:
        even = (cases.allowed / cases.allowed.sum(axis=1, keepdims=True)).astype(cases.dtype)
        return mean_field_potts(cases.rows, shares, even, float(shrinkage))[0]
    moments = Moments.of(cases.rows, shares)
    return invert(moments.mean.clip(-1, 1), moments.covariance, Naive(), shrinkage).model


def _imputations(cases: Cases) -> int:
    """A round closes the gap by the share of rows that show a pair and its closest neighbours."""
    lost = min(0.95, 1 - (1 - cases.missing_share) ** 4)
    return min(60, math.ceil(math.log(0.01) / math.log(lost))) if lost else 0


def _choose(
    cases: Cases, exact: bool, solve: Callable, choices: tuple[float, ...], start: Pairwise
) -> tuple[float, float, Pairwise]:
    """Weaken the penalty while the held-out score improves, and interpolate around the best."""
    splits = list(cases.splits())
    models, best = [start] * len(splits), (choices[0], -math.inf, start)
    path: list[float] = []
    for choice in choices:
        models = [solve(model, shares, choice) for model, (shares, _) in zip(models, splits)]
        scores = [convex.score(exact, m, cases.rows, held) for m, (_, held) in zip(models, splits)]
        path.append(float(np.mean(scores)))
        if path[-1] > best[1]:
            best = choice, path[-1], models[0]
        elif not path[-1] > best[1] - 1e-2:  # a strong L1 penalty gives one model over a range
            break
    top = choices.index(best[0])
    if not (0 < top < len(path) - 1 and math.isfinite(path[top + 1])):
        return best
    a, b, _ = np.polyfit(np.log(choices[top - 1 : top + 2]), path[top - 1 : top + 2], 2)
    return math.exp(-b / (2 * a)) if a < 0 else best[0], *best[1:]


def _matched(found: Fit, cases: Cases, data: Moments, l1: bool) -> Fit:
    model = found.model
    # The pseudolikelihood counts each pair twice, so the same prior is half the penalty here.
    penalty = found.penalty / 2
    for rate, steps in ROUNDS:
        starts = cases.draw(matching.CHAINS)
        model = matching.match(l1, cases.key(), model, starts, data, penalty, rate, steps)
        own = matching.sampled_moments(cases.key(), model, starts)
        found = _compared(replace(found, model=model), own, data)
        if (found.mean_error or 0) <= AGREEMENT:
            break
    return found


def _compared(found: Fit, own: Moments, data: Moments) -> Fit:
    mean, products = (np.abs(np.subtract(*pair)) / 2 for pair in zip(own, data))
    n, between = found.model.size, ~np.asarray(layout_of(found.model).own)
    pair_error = products[between].sum() / max(1, n * (n - 1))
    return replace(found, mean_error=float(mean.sum() / n), pair_error=float(pair_error))
