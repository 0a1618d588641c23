"""The marginals of factors, which are worked out when they are read if they would be large."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import einsum, finite_part, standard_promotion
from mfjax.pytree import Module
from mfjax.structure.listing import Listing


class Deferred(Module):
    """What a stack of tables is made from, with any batch axes."""

    @abstractmethod
    def stack(self) -> Float[Array, "..."]: ...


Joints = Sequence[Float[Array, "f ..."] | Deferred]


class FactorTables(Module, Sequence):
    """One table for each of a model's `factors`, in their order and shapes."""

    stacks: Joints
    listing: Listing | None = None  # None if each stack is one of the factors

    def __len__(self) -> int:
        return len(self.stacks if self.listing is None else self.listing.entries)

    @standard_promotion()
    def __getitem__(self, index: int | slice) -> Array | list:  # type: ignore[override]
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        if self.listing is None:
            return _stack(self.stacks[index])
        return self.listing.part(index, _stack(self.stacks[self.listing.entries[index, 0]]))

    def __repr__(self) -> str:
        return f"FactorTables({len(self):,} factors)"


class LazyTables(Module):
    """A table for each edge, which is worked out when it is indexed or converted to an array."""

    tables: Float[Array, "*batch e k k"] | Deferred

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.eval_shape(LazyTables.__jax_array__, self).shape

    @standard_promotion()
    def __jax_array__(self) -> Float[Array, "*batch e k k"]:
        return _stack(self.tables)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype)

    def __getitem__(self, index: Any) -> Array:
        return self.__jax_array__()[index]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.__jax_array__())

    def __repr__(self) -> str:
        return f"LazyTables({self.shape})"


class _Mixture(Deferred):
    probs: Float[Array, "*batch runs"]
    runs: Deferred

    def stack(self) -> Array:
        return _average(self.probs, self.runs.stack())


def mixed(probs: Float[Array, " runs"], marginals: PyTree[Array]) -> PyTree[Array]:
    """Average over the first axis, on which a run of no probability may be NaN."""

    def mix(part: Array | Deferred) -> Array | Deferred:
        return _Mixture(probs, part) if isinstance(part, Deferred) else _average(probs, part)

    return jax.tree.map(mix, marginals, is_leaf=lambda part: isinstance(part, Deferred))


def _average(probs: Float[Array, "*batch runs"], values: Array) -> Array:
    rest = values.shape[probs.ndim :]
    flat = finite_part(values).reshape(*probs.shape, values.size // probs.size)
    return einsum("...r,...rs->...s", probs, flat).reshape(probs.shape[:-1] + rest)


def _stack(stack: Array | Deferred) -> Array:
    return stack.stack() if isinstance(stack, Deferred) else stack


def joint_marginals(
    log_table: Float[Array, "*batch f joint"], cavities: list[Float[Array, "*batch f k"]]
) -> Float[Array, "..."]:
    """Add to each table a log-weight on each of its variables, and normalise."""
    logs = cavities[0]
    for cavity in cavities[1:]:
        logs = (logs[..., None] + cavity[..., None, :]).reshape(*logs.shape[:-1], -1)
    probs = jax.nn.softmax(log_table + logs)
    return probs.reshape(*probs.shape[:-1], *(cavity.shape[-1] for cavity in cavities))
