"""The fully connected conditional random field of Krähenbühl and Koltun (2011)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar, is_traced, standard_promotion
from mfjax.errors import TooLargeError
from mfjax.interactions.filters.kernel import Grid, Kernel, kept_kernels
from mfjax.interactions.filters.separable import grid_axes
from mfjax.interactions.kernels import Filtered, Kernels, Listed
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_real,
    asymmetry,
    check_state_fields,
    check_table,
    common_dtype,
    derived,
    on_device,
)
from mfjax.solve.memory import first_where
from mfjax.structure.layout import row_layout
from mfjax.variables.categorical import Categorical

MAX_LISTED = 2048  # variables, up to which the kernels are exact
MAX_AXES = 10  # of the features on a lattice
COLOUR_WIDTH = 13.0


class Filtering(NamedTuple):
    normalize: bool
    grids: tuple[Grid, ...]  # for each kernel


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class DenseCRF(Model):
    """The fully connected conditional random field, with Gaussian kernels.

    Labels x_i from 0 to K - 1 have p(x) ∝ exp(Σ h_i(x_i) + Σ_m w_m Σ_{i<j} k_m(i, j) C(x_i, x_j) +
    offset), where k(i, j) = exp(-|f_i - f_j|² / 2). Leading axes are batch axes, and broadcast.
    Past 2,048 variables the kernels are applied by filters, in linear time and memory, and the
    method is `Naive`.

    Args:
        h: The log-weight of each label, (..., N, K). -inf forbids it.
        features: A list of the f for each of M kernels, each (..., N, D).
        w: The weight of each kernel, (..., M).
        compatibility: The symmetric C, (..., K, K). By default the identity.
        normalize: Whether k is divided by √(d_i d_j), where d_i = Σ_j k(i, j).
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> mf.DenseCRF.from_image(np.zeros((8, 8, 3)), np.full((8, 8, 3), 128))
        DenseCRF(64 variables of 3 labels, 2 kernels, float32)
    """

    RANKS = {"h": 2, "features": 2, "w": 1, "compatibility": 2, "offset": 0}
    MAY_FORBID = ("h",)

    h: Float[Array, "*batch n k"]
    features: list[Float[Array, "*batch n d"]]
    w: Float[Array, "*batch m"]
    compatibility: Float[Array, "*batch k k"] | None
    normalize: bool = derived(lambda self: self.structure.normalize)
    offset: Float[Array, " *batch"]

    def __init__(
        self,
        h: ArrayLike,
        features: Sequence[ArrayLike],
        w: ArrayLike,
        compatibility: ArrayLike | None = None,
        normalize: bool = True,
        offset: ArrayLike = 0,
    ) -> None:
        if not isinstance(features, list | tuple) or not features:
            raise ValueError("features must list an array (N, D) for each kernel. Pass [features].")
        dtype = common_dtype(h, *features, w, compatibility)
        h, w = (on_device(as_real(name, value), dtype) for name, value in [("h", h), ("w", w)])
        check_state_fields(h)
        points = [as_real("features", array) for array in features]
        grids = tuple(_checked_grid(m, array, h.shape[-2]) for m, array in enumerate(points))
        if w.shape[-1:] != (len(points),):
            raise ValueError(
                f"w has shape {w.shape}, but there are {len(points)} kernels. "
                f"Give it a last axis of length {len(points)}, one weight for each."
            )
        table = None if compatibility is None else as_real("compatibility", compatibility)
        if table is not None:
            check_table(table, h.shape[-1])
            _check_symmetric(table)
        structure = Filtering(bool(normalize), grids)
        self.store(offset, structure, h=h, features=points, w=w, compatibility=table)

    @classmethod
    def from_image(
        cls,
        h: ArrayLike,
        image: ArrayLike,
        w: ArrayLike = (3.0, 10.0),
        compatibility: ArrayLike | None = None,
        *,
        smoothness_width: float = 3.0,
        appearance_width: float = 80.0,
        colour_width: float | None = None,
        normalize: bool = True,
    ) -> Self:
        """Join the pixels, numbered row by row, by a smoothness kernel and an appearance kernel.

        Args:
            h: The log-weight of each label: (..., H, W, K), or (..., H W, K).
            image: (..., H, W, channels), or (..., H, W) in grey.
            w: The weights of the two kernels.
            compatibility: As for the model.
            smoothness_width: In pixels, of the kernel on positions.
            appearance_width: In pixels, of the kernel on positions and colours.
            colour_width: Of the same kernel. By default 13, for values from 0 to 255.
            normalize: As for the model.
        """
        h, image = _as_pixels(as_real("h", h), as_real("image", image))
        colour_width = _usual_colour_width(image) if colour_width is None else colour_width
        widths = smoothness_width, appearance_width, colour_width
        if not is_traced(widths) and not all(np.all(np.asarray(width) > 0) for width in widths):
            raise ValueError(f"The widths must be above 0, not {widths}.")
        dtype, (*batch, rows, columns, channels) = common_dtype(h), image.shape
        places = np.indices((rows, columns), dtype).reshape(2, -1)[::-1].T
        arrays: Any = jnp if is_traced((image, widths)) else np
        near = arrays.broadcast_to(places / widths[1], (*batch, *places.shape))
        with standard_promotion():
            colours = image.reshape(*batch, -1, channels).astype(dtype) / widths[2]
            features = [places / widths[0], arrays.concatenate([near, colours], axis=-1)]
        return cls(h, [array.astype(dtype) for array in features], w, compatibility, normalize)

    @property
    def variables(self) -> Categorical:
        return Categorical(row_layout(*self.h.shape[-2:]))

    def plans(self) -> dict[str, PyTree[Array]]:
        """Filters are kept for as long as their features are."""
        if self.size <= MAX_LISTED:
            return {}
        pairs = zip(self.features, self.structure.grids)
        return {"kernels": [kept_kernels(self.normalize, grid, array) for array, grid in pairs]}

    def plan_ranks(self, plans: dict[str, PyTree[Array]]) -> dict[str, PyTree[int]]:
        return {name: [kernel.ranks for kernel in kernels] for name, kernels in plans.items()}

    def lower(self) -> System:
        table = jax.tree.map(lambda table: (table + table.T) / 2, self.compatibility)
        couplings: Kernels
        if self.size <= MAX_LISTED:
            couplings = Listed.of(self.variables, table, self.features, self.w, self.normalize)
        else:
            pairs = zip(self.structure.grids, self.features)
            kernels = getattr(self.structure, "kernels", None)
            kernels = kernels or [Kernel.of(self.normalize, *pair) for pair in pairs]
            couplings = Filtered(self.variables, table, kernels, self.w)
        return System(self.variables, self.h.ravel(), couplings, self.offset)

    def tempered(self, beta: Scalar) -> Self:
        return self.unchecked(h=beta * self.h, w=beta * self.w, offset=beta * self.offset)

    def with_learned(self, proposal: Self) -> Self:
        table = jax.tree.map(lambda table: (table + table.mT) / 2, proposal.compatibility)
        return super().with_learned(proposal).unchecked(features=self.features, compatibility=table)

    def _describe(self) -> str:
        return f"{self.size:,} variables of {self.h.shape[-1]} labels, {len(self.features)} kernels"


def _checked_grid(number: int, features: Any, size: int) -> Grid:
    if features.ndim < 2 or features.shape[-2] != size or not features.shape[-1]:
        raise ValueError(
            f"features[{number}] has shape {features.shape}, but h has {size:,} variables, so it "
            f"must end in ({size}, D). If the features are in rows, transpose them."
        )
    if size <= MAX_LISTED:
        return None
    if features.shape[-1] > MAX_AXES:
        raise TooLargeError(
            f"features[{number}] has {features.shape[-1]} axes, and past {MAX_LISTED:,} variables "
            f"the limit is {MAX_AXES}. Project them on fewer."
        )
    is_known = features.ndim == 2 and not is_traced(features)
    return grid_axes(np.asarray(features, float)) if is_known else None


def _check_symmetric(table: Any) -> None:
    if not is_traced(table) and first_where(asymmetry, np.asarray(table, float), 2):
        raise ValueError(
            "compatibility is not symmetric, but the pairs of a DenseCRF have no direction. "
            "Pass its symmetric part, (C + C.T) / 2."
        )


def _usual_colour_width(image: Any) -> float:
    if image.dtype.kind == "f" and not is_traced(image) and 0 < abs(np.asarray(image)).max() <= 1:
        raise ValueError(
            "The image's values are within ±1, but the usual colour_width is for 0 to 255. "
            f"Pass 255 * image, or colour_width={COLOUR_WIDTH / 255:.2g}."
        )
    return COLOUR_WIDTH


def _as_pixels(h: Any, image: Any) -> tuple[Any, Any]:
    """Return h (..., H W, K) and the image (..., H, W, channels)."""
    for pixels in image, image[..., None]:
        if pixels.ndim > 2 and h.shape[-3:-1] == pixels.shape[-3:-1]:
            return h.reshape(*h.shape[:-3], -1, h.shape[-1]), pixels
    for pixels in image, image[..., None]:
        if pixels.ndim > 2 and h.shape[-2:-1] == (math.prod(pixels.shape[-3:-1]),):
            return h, pixels
    raise ValueError(
        f"h has shape {h.shape} and the image {image.shape}. Give h (..., H, W, K) and the image "
        "(..., H, W, channels); if labels or channels come first, move them last."
    )
