"""Standard errors, from the curvature of the objective that was fitted.

The pseudolikelihood's need Godambe's sandwich. Missing values take away the curvature that their
completions disagree on (Louis, 1982). All of it is in float64, on the host.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
lazy from scipy import linalg, sparse, special

from mfjax.learning.convex import FIELD_PENALTY
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.repeats import Counted
from mfjax.learning.weighted_rows import WeightedRows
from mfjax.sampling import sample
from mfjax.solve.memory import require_memory

MAX_LISTED = 2**20  # states; past these, the model's own covariance comes from chains
FEWEST_CHAINS, CHAINS_EACH, SWEEPS = 20_000, 20, 30  # in all, and for each parameter
COMPLETIONS = 4
BLOCK_ENTRIES = 2**23

Matrix = Float[np.ndarray, "p p"]


class Fitted(NamedTuple):
    model: Pairwise
    data: Counted
    stage: str
    ridge: float  # the weight of ½ w²
    is_sparse: bool
    seed: int


def standard_errors(fitted: Fitted) -> tuple[Float[np.ndarray, " s"], Float[np.ndarray, "s s"]]:
    """Return those of `h` and `w`."""
    if fitted.stage == "mean-field":
        raise ValueError("Mean field fits no objective, so it has no errors. Use another stage.")
    model, free = fitted.model, _Parameters(fitted.model, fitted.is_sparse)
    remedy = "Fit fewer columns, or with sparse=True."
    job = f"The covariance of {free.count:,} parameters"
    require_memory(6 * 8 * free.count**2, job, remedy, host=True)
    data = WeightedRows(fitted.data, model, fitted.seed, fewest_copies=COMPLETIONS)
    data.impute(model)
    fields = 0 if model.has_spins else 2 * min(fitted.ridge, FIELD_PENALTY)
    prior = np.diag(np.where(np.arange(free.count) < free.width, fields, fitted.ridge))
    try:
        if fitted.stage != "pseudolikelihood":
            curvature = _model_covariance(free, data) - _of_rows(free, data, False)[1]
            covariance = linalg.inv(curvature + prior, assume_a="pos")
        else:
            scatter, lost = _of_rows(free, data, True)
            bread = linalg.inv(_conditional_curvature(free, data) - lost + prior)
            # It counts each pair twice, so that is how often a prior's own spread counts.
            covariance = bread @ (scatter + 2 * prior) @ bread.T
    except linalg.LinAlgError:
        raise ValueError(
            "The data does not determine every parameter, so there are no standard errors. "
            "Raise the penalty, or fit with sparse=True."
        ) from None
    return free.deviations(covariance / fitted.data.counts.sum())


class _Parameters:
    """The free parameters: fields and couplings of each variable's contrasts, which sum to 0."""

    def __init__(self, model: Pairwise, is_sparse: bool) -> None:
        self.model, self.h, self.w = model, np.asarray(model.h, float), np.asarray(model.w, float)
        allowed = (self.h > -np.inf).reshape(model.size, -1)
        self.bases = [
            np.ones((1, 1)) if model.has_spins else np.eye(len(a))[:, a] @ linalg.helmert(a.sum()).T
            for a in allowed
        ]
        self.basis = linalg.block_diag(*self.bases)
        self.owner = np.repeat(np.arange(model.size), [basis.shape[1] for basis in self.bases])
        coupled = self.w.reshape(allowed.shape * 2).any(axis=(1, 3)) | (not is_sparse)
        self.left, self.right = np.nonzero(np.triu(coupled, 1)[np.ix_(self.owner, self.owner)])
        self.width, self.count = len(self.owner), len(self.owner) + len(self.left)
        self.block_length = max(1024, BLOCK_ENTRIES // self.count)

    def states(self, rows: np.ndarray) -> Float[np.ndarray, "rows s"]:
        if self.model.has_spins:
            return rows.astype(float)
        return np.eye(len(self.h) // rows.shape[1])[rows.astype(int)].reshape(len(rows), -1)

    def conditionals(self, states: np.ndarray) -> Float[np.ndarray, "rows s"]:
        fields = (states @ self.w + self.h).reshape(len(states), self.model.size, -1)
        means = np.tanh(fields) if self.model.has_spins else special.softmax(fields, axis=2)
        return means.reshape(states.shape)

    def statistics(self, states: np.ndarray) -> Float[np.ndarray, "rows p"]:
        y = states @ self.basis
        return np.hstack([y, y[:, self.left] * y[:, self.right]])

    def scores(self, states: np.ndarray) -> Float[np.ndarray, "rows p"]:
        y, errors = states @ self.basis, (states - self.conditionals(states)) @ self.basis
        pairs = errors[:, self.left] * y[:, self.right] + y[:, self.left] * errors[:, self.right]
        return np.hstack([errors, pairs])

    def blocks(self, rows: int) -> Iterator[slice]:
        length = self.block_length
        return (slice(first, first + length) for first in range(0, rows, length))

    def deviations(self, covariance: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard deviation of each entry of `h` and `w`."""
        size, q = len(self.h), len(self.bases[0])
        values, places = np.hstack(self.bases).T, q * self.owner[:, None] + np.arange(q)
        products = values[self.left, :, None] * values[self.right, None]
        cells = size * places[self.left, :, None] + places[self.right, None]
        parts = products.ravel(), cells.ravel(), q * q * np.arange(len(self.left) + 1)
        pairs = sparse.csc_array(parts, (size**2, len(self.left)))
        entries = sparse.block_diag([sparse.csr_array(self.basis), pairs], "csr")
        used, variances = np.diff(entries.indptr) > 0, np.zeros(entries.shape[0])
        variances[used] = entries[used].multiply(entries[used] @ covariance).sum(axis=1)
        h, w = np.split(np.sqrt(variances.clip(0)), [size])
        return h, w.reshape(size, size) + w.reshape(size, size).T


def _of_rows(free: _Parameters, data: WeightedRows, by_scores: bool) -> tuple[Matrix, Matrix]:
    """Return the mean square of a row's score, and the curvature that its gaps take away."""
    scatter, lost = np.zeros((2, free.count, free.count))
    for part in data.completions(free.block_length):
        states = free.states(part.rows)
        scores = free.scores(states) if by_scores else free.statistics(states)
        means = np.add.reduceat(scores * part.weights[:, None], part.firsts)
        if by_scores:
            scatter += means.T * part.shares @ means
        if (open := part.weights < 1).any():
            apart = (scores[open] - means[part.owners[open]]).T * part.spreads[open]
            lost += apart @ free.statistics(states[open])
    return scatter, lost


def _conditional_curvature(free: _Parameters, data: WeightedRows) -> Matrix:
    states, shares = free.states(np.asarray(data.rows)), np.asarray(data.shares, float)
    means = np.split(free.conditionals(states), free.model.size, axis=1)
    y = np.column_stack([states @ free.basis, np.ones(len(states))])
    numbers = np.full((free.width, free.width + 1), -1)
    numbers[free.left, free.right] = numbers[free.right, free.left] = range(free.width, free.count)
    numbers[:, -1], curvature = range(free.width), np.zeros((free.count, free.count))
    for variable, (basis, p) in enumerate(zip(free.bases, means)):
        own = numbers[free.owner == variable]
        given, own, mean = y[:, own[0] >= 0], own[:, own[0] >= 0], p @ basis
        for a, b in np.ndindex(len(own), len(own)):
            square = 1 if free.model.has_spins else p @ (basis[:, a] * basis[:, b])
            weights = shares * (square - mean[:, a] * mean[:, b])
            curvature[np.ix_(own[a], own[b])] += given.T * weights @ given
    return curvature


def _model_covariance(free: _Parameters, data: WeightedRows) -> Matrix:
    model, counts = free.model, free.model.state_counts
    if np.log2(counts).sum() <= np.log2(MAX_LISTED):
        rows = model.variables.coded(np.indices(tuple(counts), np.int8).reshape(len(counts), -1).T)
        logs = []
        for states in (free.states(rows[block]) for block in free.blocks(len(rows))):
            fields = np.where(states != 0, free.h + states @ free.w / 2, 0)
            logs.append((fields * states).sum(axis=1))
        shares = special.softmax(np.concatenate(logs))
    else:
        count = max(FEWEST_CHAINS, CHAINS_EACH * free.count)
        drawn = sample(data.key(), model, count, init=data.draw(count), sweeps=SWEEPS)
        rows, shares = jax.device_get(drawn), np.full(count, 1 / count)
    mean, products = np.zeros(free.count), np.zeros((free.count, free.count))
    for block in free.blocks(len(rows)):
        roots = np.sqrt(shares[block])
        scaled = roots[:, None] * free.statistics(free.states(rows[block]))
        mean, products = mean + roots @ scaled, products + scaled.T @ scaled
    return products - np.outer(mean, mean)
