"""A family's Potts model at each stage, with the settings that the field has settled on."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from mfjax.learning import convex
from mfjax.learning.frequencies import mean_field_potts
from mfjax.learning.moment_matching import matched
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.repeats import Counted
from mfjax.learning.weighted_rows import WeightedRows
from mfjax.models.potts import Potts
from mfjax.structure.layout import row_layout
from mfjax.variables.categorical import Categorical

# As in plmc, against the summed loss: of each h², and times L - 1 of each w².
FIELD_PENALTY, PAIR_PENALTY = 0.01, 0.2
GAIN = 1e-4  # nats a residue, at which the pseudolikelihood has converged
MATCHING_PENALTY = 1.0  # of each ½ w², against the summed loss


class Estimate(NamedTuple):
    model: Potts
    frequencies: Float[Array, "n q"]
    converged: bool = True


def by_mean_field(family: Counted, states: int, dtype: np.dtype, pseudocount: float) -> Estimate:
    even = np.full((family.rows.shape[1], states), 1 / states, dtype)
    shares = (family.counts / family.counts.sum()).astype(dtype)
    model, frequencies, singular = _inverted(family.rows, shares, even, float(pseudocount))
    if singular:
        raise ValueError(f"A pseudocount of {pseudocount} is lost in rounding. Raise it.")
    return Estimate(model, frequencies)


def by_likelihood(
    family: Counted, states: int, dtype: np.dtype, penalty: float | None, matches: bool, seed: int
) -> Estimate:
    """Start from independent sites: under so strong a penalty they are nearer than mean field."""
    size, length = family.counts.sum(), family.rows.shape[1]
    counts = 0.5 + np.stack([np.bincount(x, family.counts, states) for x in family.rows.T])
    frequencies = (counts / counts.sum(axis=1, keepdims=True)).astype(dtype)
    variables, h = Categorical(row_layout(length, states)), np.log(frequencies).ravel()
    model = Pairwise(variables, h, jax.numpy.zeros((len(h), len(h)), dtype))
    data, converged = WeightedRows(family, model, seed), True
    first = 2 * PAIR_PENALTY * (length - 1) / size if penalty is None or matches else penalty
    settings = map(float, (first, GAIN * length, FIELD_PENALTY / size))
    model = convex.minimise(False, False, False, model, data.rows, data.shares, *settings)
    if matches:
        last = MATCHING_PENALTY / size if penalty is None else penalty
        model, agreement = matched(model, data, float(last), False, False)
        converged = agreement.converged
    return Estimate(_public(model), jax.numpy.asarray(frequencies), converged)


@jax.jit
def _inverted(*arguments: Any) -> tuple[Any, Array, Array]:
    model, frequencies, singular = mean_field_potts(*arguments)
    return model.public(), frequencies, singular


_public: Any = jax.jit(Pairwise.public)
