"""Run a schedule in the log domain: up it for the tables, and down it for marginals or a state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import finite_part, fusion_barrier, max_rows, sum_rows, take
from mfjax.methods.contraction.schedule import Rows, Schedule
from mfjax.solve.choice import Chooser

Buffer = Float[Array, " entries"]
Places = Int[Array, "2 depth rows width"]


class SmallJoins:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, (tiles, self.height) = schedule, schedule.rows.terms.shape
        rows = schedule.first_row + self.height * np.arange(tiles + 1, dtype=np.int32)
        self.starts = rows * schedule.width

    def up(
        self, inputs: Buffer, total: Callable[[Array], Array]
    ) -> tuple[Buffer, Float[Array, " tables"]]:
        """Return all the tables, and their largest entries.

        Each of those is set aside when its table is read, so that logs stay small.
        """

        def step(carry: tuple[Buffer, Array], tile: tuple[Array, Rows]) -> tuple[tuple, None]:
            (values, peaks), (start, rows) = carry, tile
            aside = finite_part(take(peaks, rows.source)).sum(axis=0)[:, None]
            made = total(self._terms(values, rows)[1] - aside)
            peaks = peaks.at[rows.target].max(lax.stop_gradient(made).max(axis=1))
            return (lax.dynamic_update_slice(values, made.ravel(), (start,)), peaks), None

        values = jnp.pad(inputs, (0, self.starts[-1] - len(inputs)))
        peaks = jnp.full_like(inputs, -jnp.inf, shape=self.schedule.tables)
        return lax.scan(step, (values, peaks), (self.starts[:-1], self.schedule.rows))[0]

    def down(self, values: Buffer, probs: Buffer) -> Buffer:
        """From the probabilities of the entries that no step reads, find those of all."""

        def step(probs: Buffer, tile: tuple[Array, Rows]) -> tuple[Buffer, None]:
            places, sums = self._terms(values, tile[1])
            weights = jnp.exp(sums - finite_part(max_rows(lax.stop_gradient(sums))))
            totals = sum_rows(weights)
            made = lax.dynamic_slice(probs, (tile[0],), (totals.size,)).reshape(totals.shape)
            flows = fusion_barrier(weights * made / jnp.where(totals == 0, 1, totals))
            for side in places:
                probs = probs.at[side].add(
                    flows, mode="promise_in_bounds", wrap_negative_indices=False
                )
            return probs, None

        return lax.scan(step, probs, (self.starts[:-1], self.schedule.rows), reverse=True)[0]

    def choose(self, values: Buffer, chosen: Int[Array, " tables"], chooser: Chooser) -> Array:
        """From an entry of each table that no step reads, choose one of every table."""
        schedule, steps = self.schedule, self.schedule.steps()
        flat = Rows._make(np.moveaxis(f, 0, -2).reshape(*f.shape[1:-1], -1) for f in schedule.rows)

        def step(chosen: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
            row, column = jnp.divmod(take(chosen, tile[1]), schedule.width)
            row = jnp.maximum(row - schedule.first_row, 0)
            rows = jax.tree.map(lambda field: jnp.asarray(field)[..., row], flat)
            places, sums = self._terms(values, rows, column)
            term = chooser.stream(tile[0]).pick(sums[..., 0])
            entries = jnp.take_along_axis(places[..., 0], term[None, None], axis=1)[:, 0]
            sources = jnp.where(tile[1] == schedule.nothing, schedule.nothing, rows.source)
            return chosen.at[sources].set(entries), None

        return lax.scan(step, chosen, (jnp.arange(len(steps)), jnp.asarray(steps)), reverse=True)[0]

    def _terms(
        self, values: Buffer, rows: Rows, column: Array | None = None
    ) -> tuple[Places, Array]:
        terms = np.arange(self.schedule.depth, dtype=np.int32)[:, None]
        patterns, used = jnp.asarray(self.schedule.patterns), terms < rows.terms
        first = rows.start[:, None] + rows.stride[:, None] * (terms * used)
        across = (
            take(patterns, rows.pattern) if column is None else patterns[rows.pattern, column, None]
        )
        places = first[..., None] + across[:, None]
        sums = take(values, places[0]) + take(values, places[1])
        return places, fusion_barrier(jnp.where(used[..., None], sums, -jnp.inf))
