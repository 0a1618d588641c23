"""The best Ising model of a table, with nothing to tune."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mfjax.errors import ConvergenceWarning, TooLargeError
from mfjax.inference import infer
from mfjax.learning import convex, matching
from mfjax.learning.cases import FOLDS, Cases
from mfjax.learning.coordinates import Moments
from mfjax.learning.data import Table, as_table, as_weights
from mfjax.learning.inversion import invert
from mfjax.learning.progress import progress_bar
from mfjax.methods.exact.method import Exact
from mfjax.methods.plefka.method import Naive
from mfjax.models.ising import Ising
from mfjax.response import covariance

STAGES = ("exact", "mean-field", "pseudolikelihood", "moments")
MOST_EXACT, MOST_COLUMNS = 20, 10_000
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
        model: The machine, on spins: 0 and False are -1. It carries the columns' names.
        stages: What ran, in order.
        penalty: As given, or as chosen on held-out rows. For "mean-field", the shrinkage.
        held_out_score: The (pseudo-)log-likelihood a row that chose the penalty.
        mean_error: The mean distance between the model's P(s_i = +1) and the data's.
        pair_error: The same for P(s_i = s_j). Both are None after a stage that draws no samples.
        rows: How many rows were used.
        missing: How many of their values were missing.
        constant: The columns that never vary, by name or index. They have no couplings.
    """

    model: Ising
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
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Fit an Ising model to rows of 0/1, ±1 or booleans, with NaN for what is missing.

    Up to 20 columns this is exact maximum likelihood. Past that, a mean field start is refined by
    the pseudolikelihood, and then moved until the model's samples agree with the data.

    Args:
        data: An array, a list of rows or a data frame.
        penalty: The weight of Σ_{i<j} ½ w_ij² against the mean log-likelihood of a row. By default
            it is chosen on held-out rows.
        l1: Penalise Σ |w_ij| instead, which sets many couplings to 0.
        weights: How much each row counts.
        stage: End with "exact", "mean-field", "pseudolikelihood" or "moments", whatever the size.
        seed: For the folds and the chains.
        progress: Whether to show a bar, on a terminal.
    """
    table = as_table(data)
    weights = as_weights(weights, len(table.spins))
    spins, weights = table.spins[weights > 0], weights[weights > 0]
    _check(Table(spins, table.names), penalty, stage)
    ups, downs = (spins > 0).sum(axis=0), (spins < 0).sum(axis=0)
    varies = (ups > 0) & (downs > 0)
    stage = stage or ("exact" if varies.sum() <= MOST_EXACT else "moments")

    # A column that never varies counts half a row against itself, which keeps its field finite.
    h, w = np.log((ups + 0.5) / (downs + 0.5)) / 2, np.zeros((len(varies),) * 2)
    found = Fit(Ising(h, w))
    if varies.any():
        with jax.enable_x64(stage == "exact"), progress_bar("Fitting", None, progress):
            cases = Cases(
                spins[:, varies], weights, np.float64 if stage == "exact" else np.float32, seed
            )
            found = _fit(cases, stage, penalty, l1)
        h[varies], w[np.ix_(varies, varies)] = jax.device_get((found.model.h, found.model.w))
    if not found.converged:
        warnings.warn(
            f"The model's samples differ from the data by {found.mean_error:.3f} in the mean "
            "probability of a unit. Raise the penalty, or use a model with hidden units.",
            ConvergenceWarning,
            stacklevel=2,
        )
    dtype = np.float32 if getattr(data, "dtype", None) == np.float32 else float
    return replace(
        found,
        model=Ising(h.astype(dtype), w.astype(dtype), names=table.names),
        rows=len(spins),
        missing=int(np.isnan(spins).sum()),
        constant=tuple(map(table.label, np.flatnonzero(~varies).tolist())),
    )


def _check(table: Table, penalty: float | None, stage: str | None) -> None:
    rows, columns = table.spins.shape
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
    if (empty := np.isnan(table.spins).all(axis=0)).any():
        raise ValueError(
            f"Column {table.label(int(empty.argmax()))!r} has no values at all. Drop it."
        )
    if columns > MOST_COLUMNS:
        raise TooLargeError(
            f"The data has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Check that samples are rows, or choose some of the columns."
        )


def _fit(cases: Cases, stage: str, penalty: float | None, l1: bool) -> Fit:
    exact = stage == "exact"
    rough, fine = (EXACT_ROUGH, EXACT_FINE) if exact else (ROUGH, FINE)

    def solve(start: Ising, shares: Any, penalty: float, tol: float = rough) -> Ising:
        if stage == "mean-field":
            return _mean_field(cases, shares, penalty)
        return convex.minimise(exact, l1, start, cases.rows, shares, float(penalty), tol)

    def complete(model: Ising, penalty: float) -> Ising:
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
    data = Moments.of(cases.rows, cases.shares)
    if exact:
        mean = infer(model, Exact()).mean
        return _compared(
            found, Moments(mean, covariance(model, Exact()) + np.outer(mean, mean)), data
        )
    return _matched(found, cases, data, l1)


def _mean_field(cases: Cases, shares: Any, shrinkage: float) -> Ising:
    moments = Moments.of(cases.rows, shares)
    return invert(moments.mean.clip(-1, 1), moments.covariance, Naive(), shrinkage).model


def _imputations(cases: Cases) -> int:
    """A round closes the gap by the share of rows that show a pair and its closest neighbours."""
    lost = min(0.95, 1 - (1 - cases.missing_share) ** 4)
    return min(60, math.ceil(math.log(0.01) / math.log(lost))) if lost else 0


def _choose(
    cases: Cases, exact: bool, solve: Callable[..., Ising], choices: tuple[float, ...], start: Ising
) -> tuple[float, float, Ising]:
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
    model, states = found.model, cases.draw(matching.CHAINS)
    # The pseudolikelihood counts each pair twice, so the same prior is half the penalty here.
    penalty = found.penalty / 2
    for rate, steps in ROUNDS:
        model, states = matching.match(l1, cases.key(), model, states, data, penalty, rate, steps)
        own, states = matching.sampled_moments(cases.key(), model, cases.draw(matching.CHAINS))
        found = _compared(replace(found, model=model), own, data)
        if (found.mean_error or 0) <= AGREEMENT:
            break
    return found


def _compared(found: Fit, own: Moments, data: Moments) -> Fit:
    mean, products = (np.abs(np.subtract(*pair)) / 2 for pair in zip(own, data))
    pairs = max(1, products.size - len(products))
    return replace(found, mean_error=float(mean.mean()), pair_error=float(products.sum() / pairs))
