"""What all models share: the pytree, the batch axes, and what follows from `lower`."""

import copy
import inspect
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar, in_current_precision, is_traced, standard_promotion
from mfjax.errors import TooLargeError
from mfjax.interactions.base import Interaction
from mfjax.interactions.system import System
from mfjax.models.checks import as_real, common_dtype, on_device
from mfjax.naming import Labels, Naming
from mfjax.solve.batch import batch_shape, map_sparingly
from mfjax.solve.memory import require_memory
from mfjax.variables.base import Variables

if TYPE_CHECKING:
    from mfjax.models.factor_graph import FactorGraph


class Model:
    """The base of all models: a frozen pytree of parameters, whose leading axes are batch axes.

    A subclass gives in `RANKS` the number of axes that each parameter has in one member, passes the
    parameters to `store`, and defines `lower`.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> warmer = model.replace(w=model.w / 2)
        >>> warmer.size, warmer.batch_shape
        (2, ())
    """

    # The number of axes that each parameter has in one member of a batch. `offset` comes last.
    RANKS: ClassVar[dict[str, int]]
    MAY_FORBID: ClassVar[tuple[str, ...]] = ()  # the parameters in which -inf forbids a state
    IS_DEEP: ClassVar[bool] = False  # if so, hidden variables interact, and have no closed sum

    offset: Float[Array, " *batch"]
    structure: Any = None  # what the batch shares and that is not traced
    names: tuple[str, ...] | None = None
    labels: Labels | None = None

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "RANKS"):
            return
        names = tuple(cls.RANKS)

        def flatten(model: Model) -> tuple[list[Any], Any]:
            return [vars(model)[name] for name in names], model.structure

        def flatten_with_keys(model: Model) -> tuple[list[Any], Any]:
            parameters, structure = flatten(model)
            return list(zip(map(jax.tree_util.GetAttrKey, names), parameters)), structure

        def unflatten(structure: Any, parameters: Any) -> Model:
            # Not through __init__: JAX rebuilds models from gradients and placeholders.
            model = object.__new__(cls)
            vars(model).update(zip(names, parameters), structure=structure)
            return model

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def store(self, offset: ArrayLike, structure: Hashable = None, **parameters: object) -> None:
        """Set the parameters in one precision, and give `offset` the batch axes of them all."""
        dtype = common_dtype(*jax.tree.leaves(parameters))
        offset = as_real("offset", offset).astype(dtype)
        arrays = {
            name: jax.tree.map(
                lambda x, n=name: on_device(as_real(n, x), dtype), value, is_leaf=_is_array
            )
            for name, value in parameters.items()
        }
        vars(self).update(arrays, offset=offset, structure=structure)
        try:
            shape = self.batch_shape
        except ValueError:
            shapes = {name: jax.tree.map(jnp.shape, getattr(self, name)) for name in self.RANKS}
            raise ValueError(
                f"The batch axes of the parameters do not broadcast: their shapes are {shapes}. "
                "Give each leading axis one length, or length 1 to share a parameter along it."
            ) from None
        if offset.shape != shape:
            offset = (np if isinstance(offset, np.ndarray) else jnp).broadcast_to(offset, shape)
        vars(self).update(offset=on_device(offset, dtype))

    @property
    def ranks(self) -> Self:
        """This pytree with each parameter replaced by its number of non-batch axes."""
        ranks = [r for name, r in self.RANKS.items() for _ in jax.tree.leaves(vars(self)[name])]
        return jax.tree.unflatten(jax.tree.structure(self), ranks)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of the parameters, broadcast together."""
        return batch_shape(self, self.ranks)

    @property
    def outline(self) -> "Outline":
        leaves, structure = jax.tree.flatten(self)
        if not self.offset.ndim:
            return Outline(structure, tuple(leaf.shape for leaf in leaves))
        pairs = zip(leaves, jax.tree.leaves(self.ranks))
        return Outline(structure, tuple(leaf.shape[leaf.ndim - rank :] for leaf, rank in pairs))

    @property
    def dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(jax.tree.leaves(self)[0].dtype)

    def lower(self) -> System:
        """Return one member as variables, fields, couplings and a constant."""
        raise NotImplementedError(f"{type(self).__name__} must define `lower`.")

    def plans(self) -> dict[str, PyTree[Array]]:
        """Return arrays that a call works out once, and that `lower` finds on `structure`."""
        return getattr(self.structure, "device_arrays", dict)()

    def plan_ranks(self, plans: dict[str, PyTree[Array]]) -> dict[str, PyTree[int]]:
        return jax.tree.map(jnp.ndim, plans)

    @property
    def variables(self) -> Variables:
        return self.outline.variables

    @property
    def size(self) -> int:
        """The number of variables."""
        return self.variables.size

    @property
    def state_counts(self) -> np.ndarray:
        """The number of states of each variable."""
        return self.variables.state_counts

    @property
    def naming(self) -> Naming:
        return _naming(self.size, self.variables.coding, self.names, self.labels)

    @property
    def visible_size(self) -> int:
        """The number of variables that data holds, which come first."""
        return self.size

    @property
    def mean_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def member_bytes(self) -> int:
        """The size of the parameters that one member does not share with the whole batch."""
        return self.dtype.itemsize * sum(
            math.prod(leaf.shape[leaf.ndim - rank :])
            for leaf, rank in zip(jax.tree.leaves(self), jax.tree.leaves(self.ranks))
            if math.prod(leaf.shape[: leaf.ndim - rank]) > 1
        )

    def is_meaningful(self, name: str, values: Array) -> Bool[Array, "..."]:
        """Mark the values that the parameter `name` may take."""
        return (values if name in self.MAY_FORBID else abs(values)) < np.inf

    def meaningful(self) -> Self:
        """Return this pytree with marks in place of the parameters."""
        marks = [
            self.is_meaningful(name, leaf)
            for name in self.RANKS
            for leaf in jax.tree.leaves(vars(self)[name])
        ]
        return jax.tree.unflatten(jax.tree.structure(self), marks)

    def log_weights(self, data: Float[Array, "rows n"]) -> Float[Array, " rows"]:
        """Return ln (Z p) of complete rows of data, less the constant, for one member."""
        system = self.lower().given()
        return jax.vmap(system.log_weight)(system.states_of(data))

    def log_conditionals(self, data: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
        """Return ln p of each value given the rest of its row, for one member."""
        system = self.lower().given()
        states = system.states_of(data)
        fields = system.fields(states, penalty=0)
        if system.couplings.may_forbid:
            forbidden = jax.vmap(jax.grad(system.couplings.zeros_met))(states) > 0
            fields = jnp.where(forbidden, -jnp.inf, fields)
        logs = jax.vmap(system.variables.log_probs)(fields, states)
        return jnp.where(jnp.isnan(data), jnp.nan, logs)

    def tempered(self, beta: Scalar) -> Self:
        """Return the model with its log-weights times `beta`."""
        return jax.tree.map(lambda leaf: beta * leaf, self)

    def with_learned(self, proposal: Self) -> Self:
        """Return `proposal` with the zeros and the offset of this model, which are not learned."""
        merged = jax.tree.map(lambda old, new: jnp.where(old == -jnp.inf, old, new), self, proposal)
        return merged.unchecked(offset=self.offset)

    def with_hidden(self, rows: Any) -> Any:
        """Turn data (..., visible) into evidence (..., N)."""
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, self.size - rows.shape[-1])]
        return (jnp if is_traced(rows) else np).pad(rows, padding, constant_values=np.nan)

    def to_factor_graph(self) -> "FactorGraph":
        """Return the same distribution as a `FactorGraph`, in which state 0 is spin -1."""
        from mfjax.models.factor_graph import FactorGraph

        if not self.outline.couplings.is_listed:
            raise TooLargeError(f"So large a {type(self).__name__} has no tables. Save it as .npz.")
        needed = 16 * self.outline.couplings.table_entries * self.dtype.itemsize
        require_memory(min(needed, 1e30), "A table for each factor", "Keep the model as it is.")
        stacks, constant = _log_tables(self)
        scopes = np.arange(self.size)[:, None], *self.outline.couplings.scopes
        factors = list(zip(scopes, stacks))
        if np.ptp(counts := self.state_counts):
            own = (np.flatnonzero(counts == k) for k in np.unique(counts))
            factors[:1] = [(i[:, None], stacks[0][..., i, : counts[i[0]]]) for i in own]
        return FactorGraph(counts, factors, constant, self.names, self.labels)

    def replace(self, **changes: object) -> Self:
        """Return a copy with some arguments changed."""
        kept = (name for name in inspect.signature(type(self)).parameters if name not in changes)
        return type(self)(**{name: getattr(self, name) for name in kept}, **changes)

    def unchecked(self, **changes: object) -> Self:
        """Return a copy with some parameters, or the structure, set as they are given."""
        model = copy.copy(self)
        vars(model).update(changes)
        return model

    def __repr__(self) -> str:
        if not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return f"{type(self).__name__}({jax.tree.leaves(self)})"
        batch = f", batch {self.batch_shape}" if self.batch_shape else ""
        return f"{type(self).__name__}({self._describe()}{batch}, {self.dtype})"

    def _describe(self) -> str:
        return f"{self.size:,} variables"


_naming = lru_cache(32)(Naming)


def _is_array(value: object) -> bool:
    """A list of arrays is several parameters, and a list of numbers one."""
    if isinstance(value, list):
        return not all(getattr(part, "ndim", 0) for part in value)
    return value is not None


@jax.jit
@standard_promotion()
def _log_tables(model: Model) -> tuple[list[Array], Array]:
    def of_member(member: Model) -> tuple[list[Array], Array]:
        system = member.lower()
        stacks = [system.variables.log_table(system.h), *system.couplings.log_tables()]
        return stacks, jnp.asarray(system.constant)

    return map_sparingly(of_member, in_current_precision(model), model.ranks)


class Outline(NamedTuple):
    """One member without its numbers: all that a plan may depend on, and what it is cached by."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def variables(self) -> Variables:
        return _lowered(self).variables

    @property
    def couplings(self) -> Interaction:
        return _lowered(self).couplings

    @property
    def size(self) -> int:
        return self.variables.size

    @property
    def name(self) -> str:
        return self.structure.node_data()[0].__name__

    def evaluate[Tree](self, function: Callable[[System], Tree]) -> Tree:
        """Apply a function for the structure of its answer, with shapes in place of numbers."""
        found = []

        def shape_of(leaf: Any) -> object:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf

        @standard_promotion()
        def trace(*leaves: Array) -> None:
            found.append(jax.tree.map(shape_of, function(self.structure.unflatten(leaves).lower())))

        jax.eval_shape(trace, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes))
        return found[0]


@lru_cache(64)
def _lowered(outline: Outline) -> System:
    return outline.evaluate(lambda system: system)
