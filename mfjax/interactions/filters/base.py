"""What a Gaussian filter is, and the derivatives that all of them share."""

from abc import abstractmethod
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from mfjax.arrays import fusion_barrier, transposed
from mfjax.pytree import Module
from mfjax.solve.rules import custom_jvp, one_by_one

Features = Float[Array, "n d"]
Rows = Float[Array, "n k"]


class Filter(Module):
    """A symmetric matrix with an empty diagonal, close to the kernel of `features`."""

    features: Features

    @abstractmethod
    def sums(self, rows: Rows) -> Rows:
        """Multiply, by any means: JAX neither differentiates this nor vectorises it."""

    def __call__(self, rows: Rows) -> Rows:
        return _filtered(self, rows)


def kernel(some: Float[Array, "s d"], others: Features) -> Float[Array, "s n"]:
    axes = zip(some.T, transposed(others))
    return fusion_barrier(jnp.exp(-sum((a[:, None] - b) ** 2 for a, b in axes) / 2))


def _linear(gaussian: Filter, rows: Rows) -> Rows:
    """Pose the product as a solve, which is where JAX can be told that a map is symmetric."""
    product = partial(one_by_one(type(gaussian).sums), gaussian)
    return lax.custom_linear_solve(lambda x: x, rows, lambda _, x: product(x), symmetric=True)


_filtered = custom_jvp(_linear)


@partial(_filtered.defjvp, symbolic_zeros=True)
def _filtered_jvp(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
    """The derivative in the features is that of the true kernel, summed by the same filter."""
    (gaussian, rows), (moved, d_rows) = primals, tangents
    sums, linear = gaussian(rows), partial(_linear, lax.stop_gradient(gaussian))
    change = jnp.zeros_like(sums) if isinstance(d_rows, SymbolicZero) else linear(d_rows)
    if isinstance(moved.features, SymbolicZero):
        return sums, change

    @jax.checkpoint
    def add_axis(change: Rows, axis: tuple[Array, Array]) -> tuple[Rows, None]:
        f, df = (values[:, None] for values in axis)
        own = df * (gaussian(f * rows) - f * sums)
        return change + own + f * linear(df * rows) - linear(f * df * rows), None

    centred = gaussian.features - gaussian.features.mean(axis=0)
    return sums, lax.scan(add_axis, change, (centred.T, moved.features.T))[0]
