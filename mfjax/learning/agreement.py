"""How closely a fitted model's own moments agree with the data's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mfjax.dispatch import solve_member
from mfjax.learning.coordinates import Moments
from mfjax.learning.pairwise import Pairwise
from mfjax.methods.exact.method import Exact
from mfjax.models.problem import Problem

# The mean error of the probabilities that is too much: in all, and as a share of the rarer states'.
DISAGREEMENT, RELATIVE_DISAGREEMENT, SAMPLING_NOISE = 0.02, 0.2, 0.001


class Agreement(NamedTuple):
    mean_error: float
    pair_error: float
    stranded: float | None
    converged: bool

    @classmethod
    def of(
        cls, model: Pairwise, samples: list[Moments], data: Moments, stranded: float | None = None
    ) -> "Agreement":
        """Judge by the samples that agree least."""
        n, between = model.size, ~np.asarray(model.own)

        def errors(own: Moments) -> tuple[float, float]:
            both = jax.device_get((own, data))
            pairs = abs(np.subtract(*(m.covariance + np.outer(m.mean, m.mean) for m in both)))
            means = abs(both[0].mean - both[1].mean)
            return float(means.sum() / 2 / n), float(pairs[between].sum() / 2 / max(1, n * (n - 1)))

        mean_error, pair_error = max(map(errors, samples))
        converged = mean_error <= tolerance(model, data) and not stranded
        return cls(mean_error, pair_error, stranded, converged)


def tolerance(model: Pairwise, data: Moments) -> float:
    mean = np.asarray(data.mean).reshape(model.size, -1)
    if model.has_many_states:  # each of which adds its sampling noise
        return DISAGREEMENT * float(np.sqrt(abs(mean * (1 - mean))).sum(axis=1).mean())
    commonest = (1 + abs(mean)) / 2 if model.has_spins else mean.max(axis=1)
    return min(DISAGREEMENT, RELATIVE_DISAGREEMENT * float(1 - commonest.mean()) + SAMPLING_NOISE)


@jax.jit
def exact_moments(model: Pairwise) -> Moments:
    slopes = jax.grad(lambda model: solve_member(Exact(), Problem(model)).log_z)(model)
    return Moments(slopes.h, slopes.w + slopes.w.T - jnp.outer(slopes.h, slopes.h))
