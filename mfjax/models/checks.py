"""Bring a model's arguments to arrays, or say what is wrong with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool
from numpy.typing import ArrayLike

from mfjax.arrays import is_sharded, is_traced
from mfjax.interactions.dense import is_symmetric
from mfjax.naming import Labels
from mfjax.solve.memory import stays_on_host
from mfjax.structure.base import as_indices
from mfjax.structure.graph import Graph
from mfjax.tuning import MAX_HOST_CHECK


def derived(getter: Callable[[Any], Any]) -> Any:
    """Declare an argument of a model that is stored in another form."""
    return property(getter)


def as_parameters(**named: ArrayLike) -> list[Array]:
    """Convert to arrays of one float type: that of the float arrays among them, or JAX's own."""
    arrays = [as_real(name, value) for name, value in named.items()]
    dtype = common_dtype(*named.values())
    return [on_device(array, dtype) for array in arrays]


def as_names(names: Iterable | None, count: int, what: str) -> tuple[str, ...] | None:
    texts = None if names is None else tuple(map(str, names))
    if texts is not None and len(texts) != count:
        raise ValueError(f"There are {len(texts)} names for {count} {what}. Give one for each.")
    return texts


def as_labels(labels: Iterable | None, counts: Sequence[int]) -> Labels | None:
    if labels is None:
        return None
    as_names(range(len(rows := list(labels))), len(counts), "variables")
    return tuple(as_names(row, count, "states") or () for row, count in zip(rows, counts))


def common_dtype(*values: object) -> np.dtype:
    sizes = {
        value.dtype.itemsize
        for value in values
        if isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    }
    return jax.dtypes.canonicalize_dtype(np.float32 if sizes and max(sizes) <= 4 else np.float64)


def on_device(array: Any, dtype: np.dtype) -> Array:
    if isinstance(array, jax.Array):
        return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)
    if stays_on_host(array) and jax.dtypes.canonicalize_dtype(array.dtype) == dtype:
        return array
    # `astype` copies, so the caller cannot change the model through the array.
    return jax.device_put(array.astype(dtype))


def as_real(name: str, value: Any) -> Any:
    try:
        if not isinstance(value, jax.Array):
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged. Give all its rows the same length.") from None
    if value.dtype.kind in "cOSUMm":
        raise ValueError(
            f"{name} must hold real numbers, but holds {value.dtype}. "
            "Pass a list or a dense array of floats."
        )
    return value


def check_fields(h: Array) -> None:
    if h.ndim == 0 or h.shape[-1] == 0:
        raise ValueError(
            f"h has shape {h.shape}, but needs a last axis with one field for each spin. "
            "For the same field on N spins, pass np.full(N, field)."
        )


def asymmetry(w: Any) -> Bool[np.ndarray, "*batch n n"] | bool:
    """Mark what rounding cannot explain. NaN is not marked: it fails as a member, on its own."""
    large = w.size > MAX_HOST_CHECK or is_sharded(w)
    if large and not is_traced(verdict := is_symmetric(w)) and verdict:
        return False
    arrays: Any = jnp if is_sharded(w) else np
    w = arrays.asarray(w)
    if (w == w.mT).all():
        return False
    off_diagonal = arrays.where(np.eye(w.shape[-1], dtype=bool), 0, abs(w))
    scale = off_diagonal.max(axis=(-2, -1), keepdims=True)
    # Generous, because a matrix is often computed in float32 or by inversion, and then converted.
    with np.errstate(invalid="ignore"):
        return abs(w - w.mT) > 1e-4 * scale + np.finfo(w.dtype).eps


def check_state_fields(h: Array) -> None:
    if h.ndim < 2 or h.shape[-2] < 1 or h.shape[-1] < 2:
        raise ValueError(
            f"h has shape {h.shape}. Give it (..., N, K), for N variables of K ≥ 2 states."
        )


def check_table(table: Any, states: int) -> None:
    if table.shape[-2:] != (states, states):
        raise ValueError(
            f"compatibility has shape {table.shape}, but h has {states} states, so it must end in "
            f"({states}, {states}). For the Potts table, pass np.eye({states})."
        )
    if not is_traced(table) and np.isinf(table).any():
        raise ValueError(
            "compatibility must be finite, since weights multiply it. "
            "To forbid a pair of states, give it -1e4, or use a FactorGraph."
        )


def as_graph(size: int, edges: ArrayLike, w: Array) -> Graph:
    pairs = as_indices("edges", edges)
    if pairs.size == 0:
        pairs = pairs.reshape(0, 2)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"edges has shape {pairs.shape}, but must be (E, 2): one row for each pair of "
            "variables. If the pairs are in columns, pass edges.T."
        )
    if w.shape[-1:] != (len(pairs),):
        raise ValueError(
            f"w has shape {w.shape}, but there are {len(pairs)} edges. "
            f"Give it a last axis of length {len(pairs)}, one coupling for each edge."
        )
    return Graph.of(size, pairs)
