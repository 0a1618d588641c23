"""Tables at definite states, where a factor is one lookup, however many shapes there are."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import finite_part, fusion_barrier, take
from mfjax.interactions import sweeps
from mfjax.interactions.base import Scores
from mfjax.interactions.system import System
from mfjax.solve.noise import uniform
from mfjax.structure.base import extended, ragged
from mfjax.structure.blocking import Blocking
from mfjax.structure.tensors import TensorNetwork
from mfjax.structure.wiring import Wiring
from mfjax.variables.base import States

Buffer = Float[Array, " entries"]  # laid out as `TensorNetwork` says


class Entries(NamedTuple):
    """Where some tables have their entries, given the states of these variables."""

    start: Int[np.ndarray, "..."]
    variables: Int[np.ndarray, "axes ..."]
    strides: Int[np.ndarray, "axes ..."]

    def at(self, states: Int[Array, "n chains"]) -> Int[Array, "... chains"]:
        moves = (take(states, v) * stride[..., None] for v, stride in zip(*self[1:]))
        return sum(moves, jnp.asarray(self.start)[..., None])


class Lookups:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, network = wiring, TensorNetwork.of(wiring)
        links = np.flatnonzero(network.table >= wiring.size)
        links = links[np.argsort(network.table[links], kind="stable")]
        # The last factor is the buffer's 0, which fills gaps.
        starts = network.starts[wiring.size : -1]
        self.ends = ragged(np.bincount(network.table[links] - wiring.size, minlength=len(starts)))
        axes = np.zeros((2, self.ends[1].max(initial=0) + 1, len(starts)), np.int32)
        axes[:, self.ends[1], self.ends[0]] = network.variable[links], network.stride[links]
        self.factors = Entries(starts, *axes)

    def scores(self, buffer: Buffer, rows: Float[Array, "chains n"]) -> Scores:
        logs = take(buffer, self.factors.at(rows.T.astype("int32")))
        return Scores(
            finite_part(logs).sum(axis=0), (logs == -jnp.inf).sum(axis=0, dtype=logs.dtype)
        )

    def sweep(self, buffer: Buffer, system: System, states: States, step: sweeps.Step) -> States:
        (blocking, tiles, (first, stride, last)), counts = self._tiles, self.wiring.indices[0]
        choices = np.arange(counts.max(), dtype=np.int32)
        rows = take(buffer, first[:, None] + jnp.minimum(choices, last[:, None]) * stride[:, None])
        rows = jnp.where(rows == -jnp.inf, -step.penalty, step.beta * rows)
        own = jnp.where(choices < counts[:, None], system.variables.log_table(system.h), -jnp.inf)
        shape, width = (len(blocking.variables), len(states)), blocking.ends.shape[2]

        def coupled(tile: Entries, numbers: Array) -> Float[Array, "width k chains"]:
            found = (take(rows, places) for places in lax.optimization_barrier(tile.at(numbers)))
            return fusion_barrier(reduce(jnp.add, found)).mT

        def noise(key: Array) -> Callable[[Array], Array]:
            marks = uniform(key, shape, buffer.dtype)
            return lambda first: lax.dynamic_slice_in_dim(marks, first, width)

        def draw(fields: Array, marks: Array, _: Array) -> Array:
            return sweeps.drawn_state(fields.swapaxes(0, 1), marks)

        own = take(jnp.pad(own, ((0, 1), (0, 0))), blocking.variables)
        kernel = sweeps.Kernel(own, tiles, coupled, noise, draw)
        numbers = sweeps.by_blocks(blocking, kernel, system.rows_of(states).astype("int32"), step)
        return system.states_of(numbers.astype(states.dtype))

    @cached_property
    def _tiles(self) -> tuple[Blocking, Entries, tuple[np.ndarray, ...]]:
        """Each end has a row over its own states, for each joint state of its factor's others.

        Also return each row's first entry in the buffer, its stride, and its last state.
        """
        (start, variables, strides), counts = self.factors, self.wiring.indices[0]
        factor, axis = (extended(part, gap) for part, gap in zip(self.ends, (-1, 0)))
        own, others = (
            (axis, factor),
            ((axis + np.arange(1, len(strides))[:, None]) % len(strides), factor),
        )
        states = np.where(strides > 0, counts[variables], 1)
        unit = np.where(strides > 0, strides, 2**31 - 1).min(axis=0)[factor]  # of the last axis
        steps, own_step = strides[others] // unit, np.maximum(strides[own] // unit, 1)
        steps = np.where(steps > own_step, steps // states[own], steps)
        lengths = states[others].prod(axis=0)
        end, row = ragged(lengths)
        joint = row + row // own_step[end] * own_step[end] * (states[own] - 1)[end]
        rows = start[factor][end] + joint * unit[end], strides[own][end], states[own][end] - 1

        blocking = Blocking.of(self.wiring.graph.colours, variables[own][:-1])
        columns = np.cumsum(lengths) - lengths, blocking.places[variables[others]], steps
        tiles = (np.moveaxis(c[..., blocking.ends], -3, 0).astype(np.int32) for c in columns)
        return blocking, Entries(*tiles), tuple(part.astype(np.int32) for part in rows)


lookups_of = lru_cache(8)(Lookups)


def suits_lookups(wiring: Wiring) -> bool:
    """Lookups pad every variable to the most states, which a few large ones can make too costly."""
    most, ends, entries, rows = int(wiring.indices[0].max()), 0, 0, 0
    for shape, scopes, *_ in wiring.links:
        size = len(scopes) * math.prod(shape)
        ends, entries = ends + scopes.size, entries + size * len(shape)
        rows += sum(size // states for states in shape)
    by_colour = 2 * (wiring.graph.colours.max() + 1) * entries
    return 0 < most * ends <= by_colour and most * rows <= 8 * entries
