"""Tables at definite states, where a factor is one lookup, however many shapes there are."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import finite_part, fusion_barrier, take
from mfjax.interactions import sweeps
from mfjax.interactions.base import Scores
from mfjax.interactions.system import System
from mfjax.structure.base import ragged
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
        (blocking, tiles), counts = self._tiles, self.wiring.layout.cardinalities
        buffer = jnp.where(buffer == -jnp.inf, -step.penalty, step.beta * buffer)
        choices = np.arange(counts.max(), dtype=np.int32)
        own = jnp.where(choices < counts[:, None], system.variables.log_table(system.h), -jnp.inf)
        shape, width = (len(blocking.variables), len(states)), blocking.ends.shape[2]

        def coupled(tile: tuple[Entries, Array, Array], numbers: Array) -> Array:
            others, stride, last = tile
            moves = jnp.minimum(choices, last[:, None]) * stride[..., None]
            places = fusion_barrier(others.at(numbers))[:, :, None] + moves[..., None]
            return take(buffer, places).sum(axis=0)

        def noise(key: Array) -> Callable[[Array], Array]:
            marks = jax.random.uniform(key, shape, buffer.dtype)
            return lambda first: lax.dynamic_slice_in_dim(marks, first, width)

        def draw(fields: Array, marks: Array, _: Array) -> Array:
            return sweeps.drawn_state(fields.swapaxes(0, 1), marks)

        own = take(jnp.pad(own, ((0, 1), (0, 0))), blocking.variables)
        kernel = sweeps.Kernel(own, tiles, coupled, noise, draw)
        numbers = sweeps.by_blocks(blocking, kernel, system.rows_of(states).astype("int32"), step)
        return system.states_of(numbers.astype(states.dtype))

    @cached_property
    def _tiles(self) -> tuple[Blocking, tuple[Entries, np.ndarray, np.ndarray]]:
        """For each end: its factor's other axes, and its own stride; and each last state."""
        start, variables, strides = self.factors
        blocking = Blocking.of(self.wiring.graph.colours, variables[self.ends[1], self.ends[0]])
        factor, axis = (
            np.append(part, gap)[blocking.ends] for part, gap in zip(self.ends, (-1, 0))
        )
        others = (axis[:, None] + np.arange(1, len(strides))[:, None, None]) % len(strides)
        entries = others, factor[:, None]
        last = np.append(self.wiring.layout.cardinalities - 1, np.int32(0))[blocking.variables]
        return blocking, (
            Entries(start[factor], blocking.places[variables[entries]], strides[entries]),
            strides[axis, factor],
            last[blocking.first[:, None] + np.arange(blocking.ends.shape[2])],
        )


lookups_of = lru_cache(8)(Lookups)
