"""The mode of a grid with one weighted table, and a bound on it, from its rows and columns.

Tree-reweighted messages run along all the rows at once, there and back, and then along all the
columns. The state that they lead to is improved by solving every other line exactly, given those
between.
"""

from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import (
    Scalar,
    finite_part,
    fusion_barrier,
    select,
    take,
    transposed,
    varying_alike,
)
from mfjax.interactions.chains import Chain, Sites
from mfjax.interactions.edge_messages import Send, Table, through_table, with_quickest
from mfjax.interactions.messages import MAX_PRODUCT
from mfjax.solve.choice import Chooser

Labels = Int[Array, "rows columns"]

PASSES = 8  # over the rows and the columns in a round, which ends with a state and a bound
MAX_ROUNDS, PATIENCE = 25, 3
# The gap to stop at, as a share of what the couplings cost. A smaller grid can go further.
CLOSE, LARGE = 5e-3, 2**20


class Grid(NamedTuple):
    """A row at a time, so that the columns are the chains."""

    own: Float[Array, "rows k columns"]
    down: Float[Array, "rows columns"]
    across: Float[Array, "rows columns"]
    table: Table

    @property
    def T(self) -> Self:
        return type(self)(transposed(self.own), self.across.T, self.down.T, self.table)

    def log_weight(self, labels: Labels) -> Scalar:
        total = jnp.take_along_axis(self.own, labels[:, None], axis=1)[:, 0]
        for axis, weights in enumerate((self.down, self.across)):
            total += weights * self.table[labels, jnp.roll(labels, -1, axis)]
        return total.sum()

    def decoded(self, ahead: Sites) -> Labels:
        """Choose each label given those above and to its left, an antidiagonal at a time."""
        (height, width), logs = self.down.shape, (self.own + ahead).mT
        rows = jnp.arange(height, dtype="int32")

        def step(before: Array, diagonal: Array) -> tuple[Array, Array]:
            columns = (diagonal - rows) % width
            above = self.down[rows - 1, columns, None] * take(self.table, jnp.roll(before, 1))
            left = self.across[rows, columns - 1, None] * take(self.table, before)
            chosen = lax.argmax(logs[rows, columns] + above + left, 1, "int32")
            return chosen, chosen

        first = varying_alike((0 * rows, self))[0]
        diagonals = lax.scan(step, first, jnp.arange(height + width - 1, dtype="int32"))[1]
        return diagonals[rows[:, None] + jnp.arange(width), rows[:, None]]

    def improved(self, send: Send, labels: Labels, parity: int) -> Labels:
        """Give every other column its best labels."""
        lines = slice(parity, None, 2)
        left, weights, right = (
            jnp.roll(x, shift, axis=1)[:, lines]
            for x, shift in [(labels, 1), (self.across, 1), (labels, -1)]
        )
        beside = weights[..., None] * take(self.table, left)
        beside += self.across[:, lines, None] * take(self.table.T, right)
        own = self.own[..., lines] + fusion_barrier(beside).mT
        chain = Chain(own, self.down[:, lines], self.table)
        return labels.at[:, lines].set(chain.chosen(chain.messages(send, True)[0], Chooser()))


class _Round(NamedTuple):
    messages: tuple[Sites, Sites, Sites]  # from below, from the right, and from both sides
    labels: Labels
    log_weight: Scalar
    bound: Scalar
    stalls: Int[Array, ""]
    number: Int[Array, ""]


def best_labels(grid: Grid) -> tuple[Labels, Scalar]:
    """Return the best labels found, and a bound on the log-weight of any."""
    general, weights = partial(through_table, MAX_PRODUCT), jnp.stack([grid.down, grid.across])
    return with_quickest(general, MAX_PRODUCT, grid.table, weights, partial(_descended, grid))


def _descended(grid: Grid, send: Send) -> tuple[Labels, Scalar]:
    turned = grid.T
    ceiling = grid.own.max(axis=1).sum() + sum(
        jnp.maximum(w * grid.table.max(), w * grid.table.min()).sum() for w in grid[1:3]
    )

    def there_and_back(grid: Grid, beside: Sites, ahead: Sites) -> tuple[Sites, Sites]:
        def sent(opposite: Sites, backwards: bool) -> Sites:
            chain = Chain((grid.own + beside - opposite) / 2, grid.down, grid.table)
            return finite_part(chain.messages(send, backwards, 0.5)[0])

        ahead = sent(behind := sent(ahead, False), True)
        return ahead, behind + ahead

    def one_pass(_: Array, messages: tuple[Sites, Sites, Sites]) -> tuple[Sites, Sites, Sites]:
        below, vertical = there_and_back(grid, messages[2], messages[0])
        right, horizontal = there_and_back(turned, transposed(vertical), messages[1])
        return below, right, transposed(horizontal)

    def one_round(old: _Round) -> _Round:
        below, right, beside = lax.fori_loop(0, PASSES, one_pass, old.messages)
        below, vertical = there_and_back(grid, beside, below)
        shift = (beside - vertical) / 2
        halves = [Chain(grid.own / 2 + shift, grid.down, grid.table)]
        halves += [Chain(turned.own / 2 - transposed(shift), turned.down, grid.table)]
        bound = sum(half.messages(send, True)[1].sum() for half in halves)
        labels = grid.decoded(below + transposed(right))
        for lines in turned, grid:
            labels = lines.improved(send, lines.improved(send, labels.T, 0), 1)
        found = grid.log_weight(labels)
        labels, best = select(found > old.log_weight, (labels, found), (old.labels, old.log_weight))
        bound = jnp.minimum(bound, old.bound)
        close = CLOSE * min(1, grid.own.size / LARGE) * (ceiling - best)
        has_stalled = ~(best - old.log_weight + old.bound - bound > close / 2)
        stalls = jnp.where(bound - best > close, (old.stalls + 1) * has_stalled, PATIENCE)
        return _Round((below, right, beside), labels, best, bound, stalls, old.number + 1)

    zero, far = jnp.zeros_like(grid.own), jnp.array(jnp.inf, grid.own.dtype)
    labels = jnp.zeros_like(grid.down, "int32")
    start = _Round((zero, transposed(zero), zero), labels, -far, far, jnp.int32(0), jnp.int32(0))
    last = lax.while_loop(
        lambda r: (r.stalls < PATIENCE) & (r.number < MAX_ROUNDS),
        one_round,
        varying_alike((start, grid))[0],
    )
    return last.labels, last.bound
