"""Which pairs to couple: a stepwise search by the extended BIC (Chen and Chen, 2008).

Each round refits the pseudolikelihood on the pairs so far, without shrinkage. What a pair would add
to twice the log-likelihood, or does add, is estimated from its score and curvature there.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
lazy from scipy.special import chdtri

from mfjax.arrays import einsum
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.sums import Rows
from mfjax.learning.weighted_rows import WeightedRows

GAMMA = 0.25  # as in eLasso (van Borkulo et al., 2014)
MAX_ROUNDS, MAX_DROPS = 100, 3
SEED = 1e-3  # of its score, that a new pair starts from

Graph = Bool[np.ndarray, "n n"]
ForPairs = Float[np.ndarray, "n n"]


def selected(
    start: Pairwise, data: WeightedRows, refit: Callable[[Pairwise], Pairwise]
) -> Pairwise:
    """Search from a model without couplings."""
    data.impute(start)
    model, tests, n = start, _Tests(start, data), start.size
    price = tests.freedoms * np.log(tests.count) + 2 * GAMMA * np.log(max(1, n - 1))
    # On a wide table that would let in many pairs by chance. This lets in about one.
    price = np.maximum(price, chdtri(tests.freedoms, 1 / max(1, math.comb(n, 2))))
    edges, drops = np.zeros((n, n), bool), np.zeros((n, n), int)
    for _ in range(MAX_ROUNDS):
        gains, scores = tests.of(model, edges)
        # A pair that keeps leaving needs a far higher gain, and then stays. That ends all cycles,
        # and keeps a pair that predicts perfectly, of which the curvature says little.
        is_final, most = drops >= MAX_DROPS, 1 + edges.sum(axis=1) // 2
        margins = gains - price * (1 + is_final)
        added = np.logical_or(*_leading(np.where(edges, 0, margins), most))
        dropped = np.logical_and(*_leading(np.where(edges & ~is_final, -margins, 0), most))
        if not (added | dropped).any():
            break
        edges, drops = (edges | added) & ~dropped, drops + dropped
        model = refit(tests.rewired(model, added, dropped, scores))
        data.impute(model)
    return model


def _leading(margins: ForPairs, most: np.ndarray) -> tuple[Graph, Graph]:
    """Mark the positive margins that are among the `most` largest of one end, and of the other."""
    ranks = np.argsort(np.argsort(-margins, axis=1), axis=1)
    chosen = (margins > 0) & (ranks < most[:, None])
    return chosen, chosen.T


class _Tests:
    """Works on each variable's statistics, whitened, so that one curvature does for a table."""

    def __init__(self, like: Pairwise, data: WeightedRows) -> None:
        self.data, self.count, self.has_spins = data, data.data.counts.sum(), like.has_spins
        states = np.asarray(_conditionals(like, data.rows)[0])
        self.mean = np.tensordot(data.shares, states, 1)
        mean = self.mean.astype(float)
        squares = 1 if like.has_spins else mean[..., None] * np.eye(mean.shape[1])
        variances, axes = np.linalg.eigh(squares - mean[..., None] * mean[:, None])
        varies = variances > max(0.25 / self.count, 1e-5 * (not like.has_spins))
        scales = np.sqrt(np.where(varies, variances, 1))[:, None]
        self.white = (varies[:, None] * axes / scales).astype(like.dtype)
        self.back = (varies[:, None] * axes * scales).astype(like.dtype)
        self.varies, self.sizes = varies, np.maximum(1, varies.sum(axis=1))
        self.freedoms = np.outer(self.sizes, self.sizes)
        self.coverage, self.noise = data.coverage_of_pairs()

    def of(self, model: Pairwise, edges: Graph) -> tuple[ForPairs, Float[np.ndarray, "n q n q"]]:
        """Return each pair's gain, and its score."""
        x, p = map(np.asarray, _conditionals(model, self.data.rows))
        z, errors = (
            np.einsum("ria,iab->rib", y, self.white, optimize=True) for y in (x - self.mean, x - p)
        )
        squares = 1 if self.has_spins else p
        spread = np.einsum("ria,ia->ri", squares * np.ones_like(p), (self.white**2).sum(axis=2))
        spread -= (np.einsum("ria,iab->rib", p, self.white, optimize=True) ** 2).sum(axis=2)
        spread, shares = spread.clip(0), np.asarray(self.data.shares)

        def both_ways(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            products = (left.reshape(len(z), -1).T * shares) @ right.reshape(len(z), -1)
            return products + products.T

        lengths, aligned = (z**2).sum(axis=2), (errors * z).sum(axis=2)
        plain, shared = both_ways(spread, lengths), both_ways(spread, spread)
        seen = both_ways((errors**2).sum(axis=2), lengths) + both_ways(aligned, aligned)
        curvature = np.stack([self._left(z, shares * v, row) for v, row in zip(spread.T, edges)])
        curvature += curvature.T
        # A third of the observed variance brings the test close to the likelihood ratio's.
        expected = curvature + shared
        variance = expected * (2 + seen / (plain + shared + 1e-30)) / 3 / self.freedoms

        scores = both_ways(errors, z).reshape(self.mean.shape * 2)
        w = _turned(np.reshape(model.w, scores.shape), self.back)
        pull = scores + (self.coverage * curvature / self.freedoms)[:, None, :, None] * w
        variance *= self.coverage + self.noise
        gains = self.count * (pull**2).sum(axis=(1, 3)) / (variance + 1e-30)
        return np.where(np.eye(len(edges), dtype=bool) | (self.coverage == 0), 0, gains), scores

    def _left(self, z: np.ndarray, weights: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """Return each variable's weighted square, less what the neighbours account for."""
        flat, used = z.reshape(len(z), -1), (neighbours[:, None] & self.varies).ravel()
        given = np.column_stack([np.ones(len(z), z.dtype), flat[:, used]])
        weighted = given.T * weights
        cross, gram = weighted @ flat, (weighted @ given).astype(float)
        inverse = np.linalg.inv(gram + (1e-6 * gram.diagonal().max() + 1e-30) * np.eye(len(gram)))
        left = np.einsum("r,ra,ra->a", weights, flat, flat) - (inverse @ cross * cross).sum(axis=0)
        left[used] = 1 / inverse.diagonal()[1:]
        return left.clip(0).reshape(self.varies.shape).sum(axis=1)

    def rewired(
        self, model: Pairwise, added: Graph, dropped: Graph, scores: np.ndarray
    ) -> Pairwise:
        """Change the couplings, but not the mean fields."""
        new = SEED * _turned(scores, self.back.swapaxes(1, 2))
        old = np.reshape(model.w, new.shape)
        change = added[:, None, :, None] * new - dropped[:, None, :, None] * old
        change = change.reshape(model.w.shape)
        return model.unchecked(
            h=np.asarray(model.h) - change @ self.mean.ravel(), w=old.reshape(change.shape) + change
        )


def _turned(tables: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return np.einsum("iajb,iac,jbd->icjd", tables, axes, axes, optimize=True)


@jax.jit
def _conditionals(model: Pairwise, rows: Rows) -> tuple[Array, Array]:
    """Return each value's statistics, and their means given the rest, as (rows, n, q)."""
    states = model.states_of(rows)
    means = jax.vmap(model.variables.mean)(einsum("ri,ij->rj", states, model.w) + model.h)
    return states.reshape(*rows.shape, -1), means.reshape(*rows.shape, -1)
