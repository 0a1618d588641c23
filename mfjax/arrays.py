"""Small array helpers that every layer shares."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

Tree = TypeVar("Tree")


def einsum(subscripts: str, *operands: ArrayLike) -> Float[Array, "..."]:
    """Contract at full precision: by default, accelerators round float32 to 10 bits or fewer."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def matmul(left: ArrayLike, right: ArrayLike) -> Float[Array, "..."]:
    """Multiply at full precision, where one side is a vector."""
    exact = partial(jnp.matmul, precision="highest")
    if jax.__version_info__ < (0, 12):
        return exact(left, right)
    # The CPU never rounds, and from JAX 0.12 is ten times slower here if it is told not to.
    return jax.lax.platform_dependent(left, right, cpu=jnp.matmul, default=exact)


def inner(left: Float[Array, " n"], right: Float[Array, " n"]) -> Float[Array, ""]:
    # On the CPU a short product is the cheaper kernel, and a long sum the more accurate one.
    return matmul(left, right) if len(left) <= 1024 else jnp.sum(left * right)


def largest(values: Float[Array, "..."]) -> Float[Array, ""]:
    """Return the largest magnitude, counting NaN as infinite: `jnp.max` can skip it."""
    return jnp.max(jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values)), initial=0)


def select(condition: Bool[Array, ""], chosen: Tree, other: Tree) -> Tree:
    """Choose between two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def or_nan(valid: Bool[Array, ""], values: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), values)


def finite_part(values: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(jnp.isfinite(values), values, 0)


def safe_log(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """Like `log`, but with derivative 0, not NaN, at 0."""
    return jnp.where(values == 0, -jnp.inf, jnp.log(jnp.where(values == 0, 1, values)))


def log_sum_exp(values: Float[Array, "..."], axis: Any = None) -> Float[Array, "..."]:
    """Like `logsumexp`, but with derivatives 0, not NaN, where all the values are -inf."""
    peak = finite_part(jax.lax.stop_gradient(values).max(axis, keepdims=True))
    return safe_log(jnp.exp(values - peak).sum(axis)) + peak.squeeze(axis)


def take(values: Array, indices: ArrayLike) -> Array:
    """Gather along the first axis, at indices that the host has already checked."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_sum(values: Array, indices: ArrayLike, size: int) -> Array:
    """Add up `values` by index: the transpose of `take`."""
    total = jnp.zeros((size, *values.shape[np.ndim(indices) :]), values.dtype)
    return total.at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def first_true(mask: np.ndarray) -> tuple[int, ...]:
    """Locate the first offender, for an error message."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def byte_count(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
