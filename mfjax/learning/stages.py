"""The stages of a fit. Each takes the estimate so far and the rows, and returns a better one."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mfjax.learning import convex
from mfjax.learning.agreement import Agreement, exact_moments
from mfjax.learning.coordinates import Moments
from mfjax.learning.frequencies import mean_field_potts
from mfjax.learning.inversion import invert_member
from mfjax.learning.moment_matching import matched
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.selection import selected
from mfjax.learning.sums import Rows, Shares
from mfjax.learning.weighted_rows import FOLDS, WeightedRows
from mfjax.methods.plefka.method import Naive

START_SHRINKAGE = 0.4
SHRINKAGES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)
PENALTIES = tuple(10 ** np.arange(1, -6.1, -0.5))
# Gains in nats a row at which a minimisation ends.
ROUGH, FINE, EXACT_ROUGH, EXACT_FINE = 3e-4, 1e-4, 1e-6, 1e-14
MATCHED_PENALTY = 0.5  # for the same prior, since the pseudolikelihood counts each pair twice
NEGLIGIBLE = 0.05  # nats in all
SLIGHT = 0.1  # a penalty against all the rows, which only keeps a perfect predictor finite


class Estimate(NamedTuple):
    model: Pairwise
    penalty: float = 0.0
    held_out_score: float | None = None
    agreement: Agreement | None = None


class Loss(NamedTuple):
    """The penalised likelihood, or pseudolikelihood."""

    exact: bool
    l1: bool = False
    sparse: bool = False  # if so, pairs that are not coupled stay so

    def minimised(
        self, start: Pairwise, rows: Rows, shares: Shares, penalty: float, tol: float | None = None
    ) -> Pairwise:
        return convex.minimise(*self, start, rows, shares, float(penalty), float(tol or self.rough))

    @property
    def rough(self) -> float:
        return EXACT_ROUGH if self.exact else ROUGH


Stage = Callable[[Estimate, WeightedRows, Loss], Estimate]


def pipeline(last: str, choose: bool, sparse: bool) -> list[Stage]:
    """List the stages up to `last`, with those that `choose` the penalty."""
    if last == "mean-field":
        return [_start, _imputation, *[_shrinkage_path] * choose, _inversion]
    end: dict[str, list[Stage]] = {"exact": [_exact_agreement], "moments": [_moment_matching]}
    first = [_selection] if sparse else [_start, *[_imputation, _penalty_path] * choose]
    return [*first, _minimum, *end.get(last, [])]


def _start(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    data.impute(old.model)
    return old._replace(model=_mean_field(old.model, data.rows, data.shares, START_SHRINKAGE))


def _imputation(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    """Complete the rows under a weak penalty, so that they can choose the real one."""
    weak = min(0.1, 10 / data.data.counts.sum())
    return old._replace(model=_completed(old.model, data, loss, weak))


def _selection(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    count, quick = data.data.counts.sum(), loss._replace(exact=False)

    def refit(model: Pairwise) -> Pairwise:
        return quick.minimised(model, data.rows, data.shares, SLIGHT / count, NEGLIGIBLE / count)

    return old._replace(model=selected(old.model, data, refit))


def _shrinkage_path(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    return _best_on_held_out(old.model, data, loss, _mean_field, SHRINKAGES)


def _penalty_path(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    best = _best_on_held_out(old.model, data, loss, loss.minimised, PENALTIES)
    # All the rows weigh more against the penalty than a fold's did.
    return best._replace(penalty=best.penalty * (1 - 1 / FOLDS) ** (0.5 if loss.l1 else 1))


def _inversion(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    return old._replace(model=_mean_field(old.model, data.rows, data.shares, float(old.penalty)))


def _minimum(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    model, size = _completed(old.model, data, loss, old.penalty), len(old.model.h)
    # On a long table, the fit must come closer to stay well within its standard errors.
    close = NEGLIGIBLE * (1 if loss.sparse else size) / data.data.counts.sum()
    tol = EXACT_FINE if loss.exact else min(FINE, close)
    return old._replace(model=loss.minimised(model, data.rows, data.shares, old.penalty, tol))


def _exact_agreement(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    moments = jax.jit(Moments.of)(old.model, data.rows, data.shares)
    return old._replace(agreement=Agreement.of(old.model, [exact_moments(old.model)], moments))


def _moment_matching(old: Estimate, data: WeightedRows, loss: Loss) -> Estimate:
    model, agreement = matched(
        old.model, data, MATCHED_PENALTY * old.penalty, loss.l1, loss.l1 or loss.sparse
    )
    return old._replace(model=model, agreement=agreement)


def _completed(start: Pairwise, data: WeightedRows, loss: Loss, penalty: float) -> Pairwise:
    return data.completed(start, partial(loss.minimised, penalty=penalty), loss.rough)


@jax.jit
def _mean_field(like: Pairwise, rows: Rows, shares: Shares, shrinkage: float) -> Pairwise:
    """Invert the rows' moments; NaN if they are singular."""
    if like.has_spins:
        mean, covariance = Moments.of(like, rows, shares)
        moments = like.unchecked(h=mean.clip(-1, 1), w=covariance)
        (model, *_), singular = invert_member(Naive(), True, moments, shrinkage)
    else:
        allowed = (like.h > -jnp.inf).astype(like.dtype).reshape(like.size, -1)
        even = allowed / allowed.sum(axis=1, keepdims=True)
        model, _, singular = mean_field_potts(rows, shares, even, shrinkage)
    return jax.tree.map(lambda leaf: jnp.where(singular & (leaf > -jnp.inf), jnp.nan, leaf), model)


def _best_on_held_out(
    start: Pairwise, data: WeightedRows, loss: Loss, solve: Callable, choices: tuple[float, ...]
) -> Estimate:
    """Weaken the penalty while the held-out score improves, and interpolate around the best."""
    splits = list(data.splits())
    models, best, highest = [start] * len(splits), Estimate(start, choices[0], -math.inf), -math.inf
    path: list[float] = []
    for choice in choices:
        models = [
            solve(m, data.rows, shares, float(choice)) for m, (shares, _) in zip(models, splits)
        ]
        scores = [
            convex.score(loss.exact, m, data.rows, held) for m, (_, held) in zip(models, splits)
        ]
        path.append(float(np.mean(scores)))
        # A smaller gain may come from the further steps of the minimisation alone.
        if path[-1] > highest + (EXACT_ROUGH if loss.exact else FINE):
            best, highest = Estimate(models[0], choice, path[-1]), path[-1]
        elif not path[-1] > highest - 1e-2:  # a strong L1 penalty gives one model over a range
            break
    top = choices.index(best.penalty)
    if not (0 < top < len(path) - 1 and math.isfinite(path[top + 1])):
        return best
    a, b, _ = np.polyfit(np.log(choices[top - 1 : top + 2]), path[top - 1 : top + 2], 2)
    peak = np.clip(-b / (2 * a), *np.log([choices[top + 1], choices[top - 1]]))
    return best._replace(penalty=math.exp(peak)) if a < 0 else best
