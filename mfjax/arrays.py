"""Small array helpers that every layer shares."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from mfjax.tuning import MAX_DOT_LENGTH, MAX_FOLDED

Scalar = Float[Array, ""]
Vector = Float[Array, " *state"]  # means, fields or messages
Flag = Bool[Array, ""]


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Let our own code broadcast and mix types, however strict JAX is with the caller's.

    Derivative and batching rules need it themselves, since JAX traces them after the call.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def einsum(subscripts: str, *operands: ArrayLike) -> Float[Array, "..."]:
    """Contract at full precision: by default, accelerators round float32 to 10 bits or fewer."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def matmul(left: ArrayLike, right: ArrayLike) -> Float[Array, "..."]:
    """Multiply at full precision, where one side is a vector."""
    exact = partial(jnp.matmul, precision="highest")
    # The CPU never rounds, and is ten times slower here if it is told not to.
    return jax.lax.platform_dependent(left, right, cpu=jnp.matmul, default=exact)


def inner(left: Float[Array, " *n"], right: Float[Array, " *n"]) -> Float[Array, ""]:
    # On the CPU a short product is the cheaper kernel, and a long sum the more accurate one.
    short = left.ndim == 1 and left.size <= MAX_DOT_LENGTH
    return matmul(left, right) if short else jnp.sum(left * right)


def largest(values: Float[Array, "..."]) -> Float[Array, ""]:
    """Return the largest magnitude, counting NaN as infinite: `jnp.max` can skip it."""
    return jnp.max(jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values)), initial=0)


def select[Tree](condition: Flag | bool, chosen: Tree, other: Tree) -> Tree:
    """Choose between two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def varying_alike[Tree](tree: Tree) -> Tree:
    """Inside `shard_map`, type every leaf as varying wherever any is, as loops and solves need."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    never = (jnp.zeros_like(leaf, bool, shape=()) for leaf in jax.tree.leaves(tree))
    return select(reduce(jnp.logical_or, never), tree, tree)


def or_nan[Tree](valid: Bool[Array, ""], values: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), values)


def finite_part(values: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(jnp.isfinite(values), values, 0)


def safe_log(values: Float[Array, "..."]) -> Float[Array, "..."]:
    """Like `log`, but with derivative 0, not NaN, at 0."""
    return jnp.where(values == 0, -jnp.inf, jnp.log(jnp.where(values == 0, 1, values)))


def log_root(logs: Array, degree: Array | int | None) -> Array:
    """Divide logarithms, with no NaN in the derivative where they are -inf."""
    return (
        logs if degree is None else jnp.where(jnp.isfinite(logs), finite_part(logs) / degree, logs)
    )


def log_2cosh(field: Array) -> Array:
    size = jnp.where(field < 0, -field, field)
    return size + jnp.log(1 + jnp.exp(-2 * size))


def softplus(odds: Array) -> Array:
    """Exact to rounding of the sum that it goes into, and far quicker on the CPU than `log1p`."""
    return odds / 2 + log_2cosh(odds / 2)


def added(terms: Iterable[Any]) -> Any:
    return reduce(operator.add, terms)


def sum_rows(values: Array) -> Array:
    return _fold(jnp.add, jnp.sum, values)


def multiply_rows(values: Array) -> Array:
    return _fold(jnp.multiply, jnp.prod, values)


def max_rows(values: Array) -> Array:
    return _fold(jnp.maximum, jnp.max, values)


def _fold(combine: Callable, reduce: Callable, values: Array) -> Array:
    """Reduce the first axis; a short one by halving it, which vectorises where `reduce` won't."""
    if len(values) > MAX_FOLDED:
        return reduce(values, axis=0)
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    folded = _fold(combine, reduce, combine(values[:half], values[half : 2 * half]))
    return combine(folded, values[-1]) if len(values) % 2 else folded


def log_sum_exp(values: Float[Array, "rows ..."]) -> Float[Array, "..."]:
    """Reduce the first axis, with derivatives 0, not NaN, where all the values are -inf."""
    peak = finite_part(max_rows(jax.lax.stop_gradient(values)))
    return safe_log(sum_rows(jnp.exp(values - peak))) + peak


def fusion_barrier[Tree](values: Tree) -> Tree:
    """Make the CPU compute `values` in a pass of their own.

    It does not vectorise arithmetic that it has fused with a gather, a join or a reshape.
    """
    return jax.lax.optimization_barrier(values) if jax.default_backend() == "cpu" else values


def transposed(values: Array) -> Array:
    """Reverse the axes in memory too. Left to itself, the CPU reads them across the grain."""
    return fusion_barrier(fusion_barrier(values.ravel()).reshape(values.shape).T.ravel()).reshape(
        values.shape[::-1]
    )


def take(values: Array, indices: ArrayLike) -> Array:
    """Gather along the first axis, at indices that the host has already checked."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_sum(values: Array, indices: ArrayLike, size: int) -> Array:
    """Add up `values` by index: the transpose of `take`."""
    total = jnp.zeros((size, *values.shape[np.ndim(indices) :]), values.dtype)
    return total.at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def in_current_precision[Tree](tree: Tree) -> Tree:
    """An array that was made under `jax.enable_x64` stays in float64 outside it."""

    def converted(leaf: Array) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return leaf if leaf.dtype == dtype else leaf.astype(dtype)

    return jax.tree.map(converted, tree)


def is_traced(values: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_sharded(values: object) -> bool:
    """Say whether this is an array at hand that is laid out over a mesh of devices."""
    if not isinstance(values, jax.Array) or isinstance(values, jax.core.Tracer):
        return False
    return isinstance(values.sharding, jax.sharding.NamedSharding)


def first_true(mask: np.ndarray) -> tuple[int, ...]:
    """Locate the first offender, for an error message."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def byte_count(tree: PyTree[Array]) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
