"""Orders for a Gibbs sweep of many chains: by colour, by blocks of a colour, or spin by spin."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from mfjax.arrays import (
    Scalar,
    einsum,
    fusion_barrier,
    matmul,
    max_rows,
    sum_rows,
    take,
    varying_alike,
)
from mfjax.solve.noise import uniform
from mfjax.structure.blocking import Blocking
from mfjax.tuning import PRODUCT_WORK, SWEEP_BLOCK, UPDATE_WORK
from mfjax.variables.base import States, Variables

if TYPE_CHECKING:
    from mfjax.interactions.system import System

Held = Bool[Array, "chains n"] | None
Block = Float[Array, "block chains"]


class Step(NamedTuple):
    key: Key[Array, ""]
    beta: float | Scalar  # that scales the couplings
    penalty: float | Scalar  # for meeting a zero of a table
    held: Held = None  # the variables that stay as they are
    sweeps: int | Int[Array, ""] = 1
    is_search: bool = False  # if so, the chains need only find good states, not weigh them

    def repeat[Tree](self, sweep: Callable[[Key[Array, ""], Tree], Tree], states: Tree) -> Tree:
        if isinstance(self.sweeps, int) and self.sweeps == 1:
            return sweep(self.key, states)
        return lax.fori_loop(
            0, self.sweeps, lambda i, old: sweep(jax.random.fold_in(self.key, i), old), states
        )


def by_colour(system: "System", states: States, step: Step) -> States:
    variables = system.variables
    colours = system.couplings.colours[variables.owner]
    movable = True if step.held is None else ~step.held[:, variables.owner]

    def sweep(key: Array, states: States) -> States:
        noise = fusion_barrier(variables.noise(key, len(states), states.dtype))

        def update(colour: Array, states: States) -> States:
            drawn = variables.draw(noise, system.fields(states, step.beta, step.penalty))
            return jnp.where((colours == colour) & movable, drawn, states)

        return lax.fori_loop(0, colours.max() + 1, update, states)

    return step.repeat(sweep, states)


class Kernel(NamedTuple):
    """How an interaction updates a block. `values` has a row for each place."""

    own: Float[Array, "places ..."]  # the fields without the couplings
    tiles: PyTree[Array]
    coupled: Callable[[PyTree, Array], Float[Array, "width ... chains"]]  # from a tile and values
    noise: Callable[[Key[Array, ""]], Callable[[Array], Array]]  # for a sweep, and its first place
    draw: Callable[[Array, Array, Array], Array]  # from a block's fields, noise and old values


def by_blocks(
    blocking: Blocking, kernel: Kernel, rows: Float[Array, "chains n"], step: Step
) -> Float[Array, "chains n"]:
    width = blocking.ends.shape[2]

    def placed(rows: Array) -> Array:
        return take(jnp.pad(rows.T, ((0, 1), (0, 0))), blocking.variables)

    held = None if step.held is None else placed(step.held)

    def sweep(key: Array, values: Array) -> Array:
        noise = kernel.noise(key)

        def update(carry: tuple[Array, Array], tile: tuple) -> tuple[tuple, None]:
            (values, fields), (first, is_last, ends) = carry, tile
            block = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=width)
            fields, old = fields + kernel.coupled(ends, values), block(values)
            new = kernel.draw(fields + block(kernel.own)[..., None], noise(first), old)
            new = jnp.where(is_last if held is None else is_last & ~block(held), new, old)
            values = lax.dynamic_update_slice_in_dim(values, new, first, 0)
            return (values, jnp.where(is_last, 0, fields)), None

        fields = jnp.zeros_like(kernel.own, shape=(width, *kernel.own.shape[1:], len(rows)))
        tiles = blocking.first, blocking.is_last, kernel.tiles
        return lax.scan(update, varying_alike((values, fields)), tiles)[0][0]

    return take(step.repeat(sweep, placed(rows)), blocking.places).T


class Factored(NamedTuple):
    """Couplings w = left @ right + a diagonal, where `right` is the identity if it is None."""

    left: Float[Array, "n p"]
    right: Float[Array, "p n"] | None = None


def in_turn(system: "System", couplings: Factored, states: States, step: Step) -> States:
    """Every spin sees every other, so they go in turn: a block's fields at once, then corrected."""
    (chains, n), (left, right) = states.shape, couplings
    width = min(SWEEP_BLOCK, n)
    padding = (0, -n % width), (0, 0)
    own = system.variables.where_observed(jnp.inf, system.h)  # type: ignore[attr-defined]
    left = jnp.pad(left, padding[0] if right is None else padding)
    right = None if right is None else jnp.pad(right, padding[::-1])

    def update(margins: Array, block: Array, carry: tuple) -> tuple:
        def part(values: Array, axis: int = 0) -> Array:
            return lax.dynamic_slice_in_dim(values, block * width, width, axis)

        (spins, overlaps), rows = carry, part(left)
        old = part(spins)
        if right is None:
            within, fields = part(rows, 1), _product(rows, spins)
        else:
            within = _product(rows, part(right, 1))
            fields = _product(rows, overlaps) - jnp.diagonal(within)[:, None] * old
        fields += part(margins)

        def flip(spin: Array, changes: Block) -> Block:
            field = fields[spin] + matmul(within[spin], changes)
            return changes.at[spin].set(jnp.where(field > 0, 1, -1) - old[spin])

        changes = lax.fori_loop(0, width, flip, jnp.zeros_like(old))
        spins = lax.dynamic_update_slice_in_dim(spins, old + changes, block * width, 0)
        return spins, None if right is None else overlaps + _product(part(right, 1), changes)

    def sweep(key: Array, carry: tuple) -> tuple:
        # A spin comes up if its field exceeds half a logistic number. An observed one cannot move.
        odds = uniform(key, (n, chains), left.dtype)
        margins = own[:, None] - jnp.log(odds / (1 - odds)) / 2
        margins = (
            margins if step.held is None else jnp.where(step.held.T, states.T * jnp.inf, margins)
        )
        margins = jnp.pad(fusion_barrier(margins), padding)
        return lax.fori_loop(0, len(margins) // width, partial(update, margins), carry)

    spins = jnp.pad(states.T, padding)
    return step.repeat(sweep, (spins, None if right is None else _product(right, spins)))[0][:n].T


def one_at_a_time(
    system: "System",
    rows: Array,
    field: Callable[[Array, Array], Array],
    states: States,
    step: Step,
) -> States:
    """Draw variables of Q states in turn. `field` takes one's row of couplings, and the states."""
    own, held = system.variables.log_table(system.h), step.held
    (n, q), chains = own.shape, len(states)

    def update(chosen: Float[Array, "n q chains"], inputs: tuple) -> tuple[Array, None]:
        variable, row, h, mark = inputs
        state = drawn_state(h[:, None] + field(row, chosen), mark)
        drawn = jax.nn.one_hot(state, q, axis=0, dtype=chosen.dtype)
        drawn = drawn if held is None else jnp.where(held[:, variable], chosen[variable], drawn)
        return chosen.at[variable].set(drawn), None

    def sweep(key: Array, chosen: Float[Array, "n q chains"]) -> Array:
        marks = uniform(key, (n, chains), states.dtype)
        return lax.scan(update, chosen, (jnp.arange(n), rows, own, marks))[0]

    return step.repeat(sweep, states.T.reshape(n, q, -1)).reshape(-1, chains).T


def product_work(variables: Variables, terms: int) -> float:
    """Estimate the work of a sweep that takes its fields from matrix products."""
    return 2 * UPDATE_WORK * len(variables.owner) + PRODUCT_WORK * terms


def drawn_state(fields: Float[Array, "k ..."], marks: Float[Array, "..."]) -> Int[Array, "..."]:
    """Invert the distribution along the first axis, at marks from 0 to under 1."""
    weights = jnp.exp(fields - max_rows(fields))
    reached = (jnp.cumsum(weights, axis=0) - weights <= marks * sum_rows(weights)) & (weights > 0)
    return max_rows(reached * lax.broadcasted_iota("int32", reached.shape, 0))


_product = partial(einsum, "ij,jk->ik")
