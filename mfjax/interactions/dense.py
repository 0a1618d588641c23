"""Couplings between all pairs of spins, as a matrix."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import Vector, matmul, multiply_rows, sum_rows, take
from mfjax.interactions import sweeps
from mfjax.interactions.base import Interaction, Scopes
from mfjax.interactions.marginals import Joints
from mfjax.interactions.pairs import Pairs
from mfjax.interactions.system import System
from mfjax.solve.loop import anywhere, runs_on_cpu
from mfjax.tuning import MAX_DOT_LENGTH, SLOW_TRANSPOSE
from mfjax.variables.base import Marginals, States
from mfjax.variables.spins import Spins

Matrix = Float[Array, "n n"]


class AllPairs(Interaction):
    """The structure of an interaction that joins every pair of variables, without listing them."""

    IS_COMPLETE = True

    @property
    def scopes(self) -> Scopes:
        return [np.stack(np.triu_indices(self.variables.size, 1), axis=1)]

    @property
    def arity(self) -> int:
        return 2

    @property
    def is_forest(self) -> bool:
        return False

    @property
    def colours(self) -> Int[np.ndarray, " n"]:
        return np.arange(self.variables.size)

    @property
    def message_count(self) -> int:
        return self.variables.size * len(self.variables.owner)

    @property
    def table_entries(self) -> int:
        return len(self.variables.owner) ** 2 // 2

    def edge_probs(self, given: Array | None) -> Array:
        n = self.variables.size
        if given is None:
            return jnp.asarray(min(1.0, 2 / n))
        return super().edge_probs(given[np.triu_indices(n, 1)] if given.shape == (n, n) else given)

    def arranged(self, marginals: Marginals, joints: Joints) -> Float[Array, "n n k k"]:
        own = marginals[:, :, None] * np.eye(marginals.shape[1], dtype=marginals.dtype)
        pairs: Array = joints[0].reshape(-1, *own.shape[1:])  # type: ignore[union-attr]
        (n, count), (i, j) = (len(own), len(pairs)), np.triu_indices(len(own), 1)
        places = np.diag(np.arange(n))
        places[i, j], places[j, i] = n + np.arange(2 * count).reshape(2, -1)
        return take(jnp.concatenate([own, pairs, pairs.mT]), places)


class Dense(AllPairs, Pairs):
    @classmethod
    def of(cls, w: Matrix) -> Self:
        """Take the symmetric part of `w`, without its diagonal."""

        def hollow(w: Matrix) -> Matrix:
            return jnp.where(jnp.eye(len(w), dtype=bool), 0, w)

        def symmetrised(w: Matrix) -> Matrix:
            return hollow((w + w.T) / 2)

        if len(w) < SLOW_TRANSPOSE or not runs_on_cpu():
            return cls(symmetrised(w))
        lopsided = anywhere(~is_symmetric(jax.lax.stop_gradient(w)))
        return cls(jax.lax.cond(lopsided, symmetrised, hollow, w))

    @property
    def variables(self) -> Spins:
        return Spins(len(self.entries))

    @property
    def multiply(self) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(multiply_symmetric)

    def dense(self) -> Matrix:
        return self.entries

    def to_edges(self, vector: Vector) -> Matrix:
        return jnp.broadcast_to(vector, self.entries.shape)  # by columns, which reduce faster

    def to_vertices(self, edges: Matrix) -> Vector:
        return sum_rows(edges)

    def vertex_products(self, edges: Matrix) -> Vector:
        return multiply_rows(edges)

    def reverse(self, edges: Matrix) -> Matrix:
        return edges.T

    def like_w(self, edges: Matrix) -> Matrix:
        return edges

    def by_scope(self, like_w: Array) -> Float[Array, "f ..."]:
        return like_w[np.triu_indices(len(like_w), 1)]

    def from_scopes(self, values: Float[Array, " f"]) -> Matrix:
        i, j = np.triu_indices(len(self.entries), 1)
        return jnp.ones_like(self.entries).at[i, j].set(values).at[j, i].set(values)

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, self.entries.size)

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        return sweeps.in_turn(system, sweeps.Factored(step.beta * self.entries), states, step)


def multiply_symmetric(matrix: Matrix, vector: Vector) -> Vector:
    # Each side is the faster one on the CPU at its sizes.
    return matmul(vector, matrix) if len(vector) < MAX_DOT_LENGTH else matmul(matrix, vector)


@jax.jit
def is_symmetric(w: Float[Array, "*batch n n"]) -> Bool[Array, ""]:
    """Test to rounding, by multiplying from both sides: far cheaper than to transpose."""
    probe = np.random.default_rng(0).uniform(1, 2, w.shape[-1]).astype(w.dtype)
    probe[1::2] *= -1
    probes = 0 * w[..., 0, :] + probe  # sharded like `w`
    right, left = matmul(w, probes[..., None])[..., 0], matmul(probes[..., None, :], w)[..., 0, :]
    rounding = 16 * jnp.finfo(w.dtype).eps * jnp.max(abs(right), axis=-1, keepdims=True)
    return ~jnp.any(abs(right - left) > rounding)
