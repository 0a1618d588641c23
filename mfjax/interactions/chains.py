"""Exact sums, draws and modes along a chain with one weighted table, by dynamic programming.

Chains may run side by side, on the axes after the states.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import (
    Scalar,
    einsum,
    finite_part,
    inner,
    log_sum_exp,
    matmul,
    max_rows,
    safe_log,
    take,
)
from mfjax.interactions.edge_messages import (
    Send,
    Table,
    common_weight,
    through_table,
)
from mfjax.interactions.messages import SUM_PRODUCT
from mfjax.interactions.shared_table import in_blocks
from mfjax.solve.choice import Chooser
from mfjax.solve.rules import along, custom_jvp

Sites = Float[Array, "n k ..."]


class Chain(NamedTuple):
    own: Sites
    weights: Float[Array, "n ..."]  # of the edge to the next site: 0 at the last
    table: Table

    def messages(self, send: Send, backwards: bool, share: float = 1) -> tuple[Sites, Array]:
        """Return what each site hears from one side, and the sum of the peaks set aside.

        A site passes on the `share` of what it hears.
        """
        table = self.table.T if backwards else self.table
        weights = jnp.roll(self.weights, 1, axis=0) if backwards else self.weights

        def step(heard: Array, site: tuple[Array, Array]) -> tuple[Array, tuple]:
            cavity = site[0] + share * heard
            peak = max_rows(lax.stop_gradient(cavity))
            return send(table, site[1], cavity - finite_part(peak)), (heard, peak)

        first = jnp.zeros_like(self.own[0] + self.weights[0] + self.table[0, 0])
        last, (heard, peaks) = lax.scan(step, first, (self.own, weights), reverse=backwards)
        return heard, peaks.sum(axis=0) + last[0]

    def chosen(self, ahead: Sites, chooser: Chooser) -> Int[Array, "n ..."]:
        """Choose each state in turn, given the one before and the messages from `ahead`."""

        def step(state: Array, site: tuple) -> tuple[Array, Array]:
            number, logs, weight = site
            logs += weight * jnp.moveaxis(take(self.table, state), -1, 0)
            return (state := chooser.stream(number).pick(logs)), state

        sites = jnp.arange(len(ahead)), self.own + ahead, jnp.roll(self.weights, 1, axis=0)
        return lax.scan(step, jnp.zeros_like(sites[1][0, 0], "int32"), sites)[1]


class Sums(NamedTuple):
    log_z: Scalar
    cavities: Float[Array, "2 n k"]  # normalised, at both ends of the edge from each site
    slopes: Chain  # of ln Z


@custom_jvp
def summed(chain: Chain) -> Sums:
    return _quick_sums(chain)


@summed.defjvp
def _summed_jvp(primals: tuple, tangents: tuple) -> tuple[Sums, Sums]:
    """The derivative of ln Z is already at hand."""
    sums, changes = summed(*primals), along(_general_sums, primals, tangents)
    return sums, changes._replace(log_z=sum(map(inner, sums.slopes, tangents[0])))


def _general_sums(chain: Chain) -> Sums:
    send = partial(through_table, SUM_PRODUCT)
    (behind, log_z), (ahead, _) = chain.messages(send, False), chain.messages(send, True)

    def normalised(heard: Sites) -> Sites:
        return (logs := chain.own + heard) - finite_part(log_sum_exp(logs.T))[:, None]

    marginals = jnp.exp(normalised(behind + ahead))
    cavities = jnp.stack([normalised(behind), jnp.roll(normalised(ahead), -1, axis=0)])

    def edges(table: Table, weights: Array) -> Scalar:
        def block(weights: Array, first: Array, second: Array) -> Array:
            return log_sum_exp(through_table(SUM_PRODUCT, table, weights, first) + second)

        return finite_part(in_blocks(block, [weights, *cavities.mT], table.size)).sum()

    by_table, by_weight = jax.grad(edges, (0, 1))(chain.table, chain.weights)
    return Sums(log_z, cavities, Chain(marginals, by_weight, by_table))


def _quick_sums(chain: Chain) -> Sums:
    weight, is_common = common_weight(chain.table, chain.weights)
    return lax.cond(is_common, partial(_by_products, weight), _general_sums, chain)


def _by_products(weight: Scalar, chain: Chain) -> Sums:
    """With one weight on all the edges, as in a CRF on sequences, a step is a matrix product."""
    own, weights, table = chain
    peaks, top = finite_part(own.max(axis=1)), table.max()
    local, odds = jnp.exp(own - peaks[:, None]), jnp.exp(weight * (table - top))

    def passed(odds: Table, weights: Array, backwards: bool) -> Sites:
        def step(heard: Array, site: tuple[Array, Array]) -> tuple[Array, Array]:
            cavity = site[0] * heard
            cavity /= _nonzero(cavity.sum())
            return jnp.where(site[1] == 0, 1, matmul(cavity, odds)), heard

        first = jnp.ones_like(local[0] + weights[0] + odds[0])
        return lax.scan(step, first, (local, weights), reverse=backwards)[1]

    behind, ahead = passed(odds, weights, False), passed(odds.T, jnp.roll(weights, 1), True)
    first, second = local * behind, jnp.roll(local * ahead, -1, axis=0)
    log_z = jnp.sum(safe_log(sums := first.sum(axis=1)) + peaks + top * weights)
    first, second = first / _nonzero(sums)[:, None], second / _nonzero(second.sum(axis=1))[:, None]
    totals, joined, apart = (
        (einsum("na,ab->nb", first, matrix) * second).sum(axis=1)
        for matrix in (odds, odds * table, table)
    )
    by_table = odds * einsum("na,nb->ab", first * (weights / _nonzero(totals))[:, None], second)
    by_weight = jnp.where(weights == 0, apart, joined / _nonzero(totals))
    marginals = first * ahead / _nonzero((first * ahead).sum(axis=1))[:, None]
    return Sums(log_z, jnp.log(jnp.stack([first, second])), Chain(marginals, by_weight, by_table))


def _nonzero(totals: Array) -> Array:
    return jnp.where(totals == 0, 1, totals)
