"""Choose the filter for some features, normalise it, and keep it for as long as they live."""

import weakref
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import finite_part, in_current_precision, is_traced, standard_promotion
from mfjax.interactions.filters.base import Features, Filter, Rows
from mfjax.interactions.filters.permutohedral import Permutohedral
from mfjax.interactions.filters.separable import Axis, Separable
from mfjax.pytree import Module
from mfjax.solve.batch import map_members
from mfjax.solve.memory import require_memory
from mfjax.solve.rules import one_by_one

Grid = tuple[Axis, ...] | None


class Kernel(Module):
    """A filter, with a factor on each side of it."""

    gaussian: Filter
    sides: Float[Array, "n 1"]

    @classmethod
    def of(cls, normalize: bool, grid: Grid, features: Features) -> Self:
        # Without the barrier, the compiler would build the filter of constant features, slowly.
        features = finite_part(lax.optimization_barrier(features))
        gaussian = Separable.of(features, grid) if grid else Permutohedral.of(features)
        ones = jnp.ones_like(features[:, :1])
        return cls(gaussian, lax.rsqrt(1 + gaussian(ones)) if normalize else ones)

    @property
    def ranks(self) -> Self:
        return jax.tree.map(lambda leaf: leaf.ndim - self.sides.ndim + 2, self)

    def __call__(self, rows: Rows) -> Rows:
        return self.sides * self.gaussian(self.sides * rows)


_KEPT: dict[tuple, Kernel] = {}


def kept_kernels(normalize: bool, grid: Grid, features: Float[Array, "*batch n d"]) -> Kernel:
    if not isinstance(features, jax.Array) or is_traced(features):
        return _built(normalize, grid, features)
    key = id(features), jax.dtypes.canonicalize_dtype(features.dtype), normalize, grid
    if key not in _KEPT:
        with jax.core.eval_context():  # it must outlive any trace
            _KEPT[key] = _built(normalize, grid, features)
        weakref.finalize(features, _KEPT.pop, key, None)
    return _KEPT[key]


@partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _built(normalize: bool, grid: Grid, features: Float[Array, "*batch n d"]) -> Kernel:
    n, d = features.shape[-2:]
    each = 0 if grid else 4 * n * (d + 1) * (d + 4 + 2**d // 32)
    job = f"The lattice of features {features.shape}"
    require_memory(each * (4 + features.size // (n * d)), job, "Use a smaller batch or image.")
    build = one_by_one(partial(Kernel.of, normalize, grid))
    return map_members(build, in_current_precision(features), 2, each)
