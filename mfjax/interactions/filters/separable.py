"""Features on an even grid, where the kernel is a convolution along each axis in turn."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import fusion_barrier
from mfjax.interactions.filters.base import Features, Filter, Rows

REACH = 3.5  # widths, past which lies 1/2000 of the kernel's weight on an axis
MAX_RADIUS = 32  # points, past which the permutohedral lattice is far quicker


class Axis(NamedTuple):
    length: int
    stride: int
    radius: int


def grid_axes(features: Float[np.ndarray, "n d"]) -> tuple[Axis, ...] | None:
    """Recognise the points of a grid, listed row by row."""
    strides = (features != features[0]).argmax(axis=0)
    columns = [column for column in np.argsort(-strides) if strides[column]]
    ends = [len(features), *strides[columns].tolist()]
    nested = all(outer > inner and not outer % inner for outer, inner in zip(ends, ends[1:]))
    if ends[-1] != 1 or not nested:
        return None
    axes = []
    for column, outer, stride in zip(columns, ends, ends[1:]):
        values, length = features[:, column].reshape(-1, outer // stride, stride), outer // stride
        even, spacing = np.linspace(values[0, 0, 0], values[0, -1, 0], length, retstep=True)
        if not spacing or not abs(values - even[:, None]).max() < 1e-3:
            return None
        axes.append(Axis(length, stride, min(length - 1, math.floor(REACH / abs(spacing) + 0.5))))
    return tuple(axes) if max(axis.radius for axis in axes) <= MAX_RADIUS else None


class Separable(Filter):
    taps: list[Float[Array, " radius"]]
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, features: Features, axes: tuple[Axis, ...]) -> Self:
        features = lax.stop_gradient(features)  # a step along a gradient would leave the grid
        lines = (features[: a.stride * (a.radius + 1) : a.stride] - features[0] for a in axes)
        return cls(features, [jnp.exp(-(line[1:] ** 2).sum(axis=1) / 2) for line in lines], axes)

    def sums(self, rows: Rows) -> Rows:
        margins = [(axis.radius,) * 2 for axis in self.axes] + [(0, 0)]
        total = jnp.pad(rows.reshape(*(axis.length for axis in self.axes), -1), margins)
        lengths = list(total.shape)
        for number, ((length, _, radius), taps) in enumerate(zip(self.axes, self.taps)):
            # With the inner axes merged, every shift is a long and contiguous slice.
            step = math.prod(lengths[number + 1 :])
            lines = fusion_barrier(total).reshape(-1, lengths[number] * step)
            if not number:  # whose rows are for threads to share
                lines, step = lines.reshape(-1, step), 1
            shifted = [
                lax.slice_in_dim(lines, i * step, (i + length) * step, axis=min(number, 1))
                for i in range(2 * radius + 1)
            ]
            pairs = zip(taps, shifted[radius + 1 :], reversed(shifted[:radius]))
            total = sum((tap * (a + b) for tap, a, b in pairs), shifted[radius])
        return fusion_barrier(total).reshape(rows.shape) - rows
