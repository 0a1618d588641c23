"""Run the large joins of a tree one by one, as batched products of matrices.

They multiply weights, which is fast, but in a range that strong couplings can leave. So a weight
that would underflow is raised to a floor. That can only raise Z, and the derivative in the floor
says by how much. If that is more than rounding, the joins are redone in the log domain.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import (
    Scalar,
    einsum,
    finite_part,
    fusion_barrier,
    or_nan,
    safe_log,
    select,
    take,
)
from mfjax.methods.contraction.schedule import Schedule
from mfjax.solve.choice import Chooser
from mfjax.solve.loop import anywhere

Flat = Float[Array, " entries"]
Operands = tuple[Float[Array, "b n k"], Float[Array, "b k m"]]


class Product(NamedTuple):
    """The variables along each axis of (b, n, k) × (b, k, m). The larger table is on the right."""

    node: int
    children: tuple[int, int]
    b: list[int]
    n: list[int]
    k: list[int]
    m: list[int]

    @property
    def axes(self) -> tuple[list[list[int]], list[list[int]]]:
        return [self.b, self.n, self.k], [self.b, self.k, self.m]


class Domain(NamedTuple):
    """`scaled` divides a table by its largest entry, and returns that too."""

    from_logs: Callable[[Array], Array]
    to_logs: Callable[[Array], Array]
    scaled: Callable[[Array], tuple[Array, Scalar]]
    product: Callable[[Array, Array], Array]


class LargeJoins:
    """Their `inputs` are other nodes, which are read from the schedule's buffer at `places`.

    If `hopeful`, they give NaN where they would be redone, which saves most of the compilation.
    """

    def __init__(
        self, schedule: Schedule, large: Bool[np.ndarray, " nodes"], hopeful: bool
    ) -> None:
        tree, self.hopeful = schedule.tree, hopeful
        self.counts, self.root = tree.network.counts, tree.root
        self.products: list[Product] = []
        self.order: dict[int, list[int]] = {}  # of the variables of each node's table
        self.inputs: list[int] = []

        def visit(node: int) -> None:
            kept = sorted(tree.kept.variable[tree.kept.node == node].tolist())
            if not large[node]:
                self.inputs.append(node)
                self.order[node] = kept
                return
            first, second = sorted(tree.children[node - tree.leaves], key=tree.entries.__getitem__)
            for child in second, first:
                visit(child)
            left, right = self.order[first], self.order[second]
            k = [v for v in dict.fromkeys(right + left) if v not in kept]
            b = [v for v in right if v in kept and v in left]
            n, m = ([v for v in own if v not in b + k] for own in (left, right))
            self.products.append(Product(node, (first, second), b, n, k, m))
            self.order[node] = b + n + m

        visit(tree.root)
        places = [schedule.places(node, self.order[node]) for node in self.inputs]
        self.places, self.ends = np.concatenate(places), np.cumsum([0, *map(len, places)])

    def marginals(self, logs: Flat) -> tuple[Scalar, Flat]:
        """Return ln Z, and the probability of each entry of the inputs."""
        if not self.products:
            return logs[0], jnp.ones_like(logs)
        return self._safely(lambda probs, _: probs, logs)

    def operands(self, logs: Flat, chooser: Chooser) -> tuple[Scalar, list[Operands]]:
        """Return the total over all states, and the log-tables that each join multiplies."""
        if not self.products:
            return logs[0], []
        if chooser.key is None:
            return self._up(_log_domain(_max_plus), logs)
        return self._safely(lambda _, operands: operands, logs)

    def choose(self, operands: list[Operands], chooser: Chooser) -> Int[Array, " inputs"]:
        """Choose an entry of each input, as its place in the buffer."""
        states: dict[int, Array] = {}

        def index(variables: list[int]) -> Array:
            total = jnp.int32(0)
            for variable in variables:
                total = total * self.counts[variable] + states[variable]
            return total

        for product, (left, right) in reversed(list(zip(self.products, operands))):
            b, n, m = map(index, (product.b, product.n, product.m))
            k = chooser.stream(product.node).pick(left[b, n] + right[b, :, m])
            for variable in reversed(product.k):
                k, states[variable] = jnp.divmod(k, self.counts[variable])
        entries = jnp.stack([index(self.order[node]) for node in self.inputs])
        return jnp.asarray(self.places)[self.ends[:-1].astype(np.int32) + entries]

    def _safely[Tree](
        self, wanted: Callable[[Flat, list[Operands]], Tree], logs: Flat
    ) -> tuple[Scalar, Tree]:
        def attempt(domain_of: Callable[[Scalar], Domain]) -> tuple[tuple[Scalar, Tree], Scalar]:
            log_z, back, operands = jax.vjp(
                lambda logs, floor: self._up(domain_of(floor), logs),
                logs,
                jnp.ones_like(logs[0]),
                has_aux=True,
            )
            # The derivative in a large weight is small, and would underflow without this gain.
            gain = 2.0 ** (jnp.finfo(logs.dtype).maxexp // 4)
            probs, excess = back(jnp.full_like(log_z, gain))
            return (log_z, wanted(probs / gain, operands)), excess / gain

        answer, excess = attempt(_weight_domain)
        unsound = ~(excess <= jnp.finfo(logs.dtype).eps)
        if self.hopeful:
            return or_nan(~unsound, answer[0]), answer[1]

        def redone() -> tuple[Scalar, Tree]:
            return select(unsound, attempt(lambda _: _log_domain(_log_product))[0], answer)

        return lax.cond(anywhere(unsound), redone, lambda: answer)

    def _up(self, domain: Domain, logs: Flat) -> tuple[Scalar, list[Operands]]:
        owner = np.repeat(np.arange(len(self.inputs), dtype=np.int32), np.diff(self.ends))
        shifts = finite_part(jax.ops.segment_max(lax.stop_gradient(logs), owner, len(self.inputs)))
        parts = jnp.split(
            fusion_barrier(domain.from_logs(logs - take(shifts, owner))), self.ends[1:-1]
        )
        tables, peaks, all_operands = dict(zip(self.inputs, parts)), [], []
        for product in self.products:
            operands = [
                self._arranged(tables.pop(child), self.order[child], axes)
                for child, axes in zip(product.children, product.axes)
            ]
            tables[product.node], peak = domain.scaled(domain.product(*operands).ravel())
            peaks.append(peak)
            all_operands.append(tuple(map(domain.to_logs, operands)))
        scales = domain.to_logs(jnp.stack([*peaks, tables[self.root][0]]))
        return shifts.sum() + scales.sum(), all_operands  # type: ignore[return-value]

    def _arranged(self, table: Flat, order: list[int], axes: list[list[int]]) -> Array:
        """Transpose, with variables that stay together as one axis."""
        wanted = [variable for axis in axes for variable in axis]
        places = [order.index(variable) for variable in wanted if variable in order]
        groups = itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0])
        runs = [[place for _, place in run] for _, run in groups]
        before = sorted(runs)
        table = table.reshape([self._size([order[place] for place in run]) for run in before])
        # The barrier keeps the many axes out of the product: see `solve.batch`.
        table = table.transpose(list(map(before.index, runs))).ravel()
        return lax.optimization_barrier(table.reshape(list(map(self._size, axes))))

    def _size(self, variables: list[int]) -> int:
        return math.prod(self.counts[variables].tolist())


def _weight_domain(floor: Scalar) -> Domain:
    """Weights lie where no product of two underflows, and no sum of those overflows; or are 0."""
    limits = jnp.finfo(floor.dtype)
    top, least = 2.0 ** (limits.maxexp // 2 - 15), 2.0 ** (limits.minexp // 2 + 1)

    def raised(weights: Array, is_possible: Array) -> Array:
        # The derivative counts a floor under the zeros too, which is safe and needs no mask.
        return weights + (least * floor - jnp.where(is_possible, 0, least).astype(floor.dtype))

    def scaled(weights: Array) -> tuple[Array, Scalar]:
        peak = jnp.maximum(lax.stop_gradient(weights).max() / top, limits.tiny * top)
        return raised(weights * (1 / peak), weights > 0), peak

    return Domain(
        lambda logs: raised(top * jnp.exp(logs), logs > -jnp.inf),
        lambda weights: safe_log(weights / top),
        scaled,
        partial(einsum, "bnk,bkm->bnm"),
    )


def _log_domain(product: Callable[[Array, Array], Array]) -> Domain:
    return Domain(lambda logs: logs, lambda logs: logs, _shifted, product)


def _by_row(reduce: Callable[[Array], Array], left: Array, right: Array) -> Array:
    """Reduce the terms (b, k, m) of each n in turn, so that they take no more room than `right`."""
    sums = lax.map(lambda row: reduce(row[..., None] + right), left.swapaxes(0, 1))
    return sums.swapaxes(0, 1)


def _max_plus(left: Float[Array, "b n k"], right: Float[Array, "b k m"]) -> Float[Array, "b n m"]:
    return _by_row(lambda terms: terms.max(axis=1), left, right)


def _log_sums(left: Float[Array, "b n k"], right: Float[Array, "b k m"]) -> Float[Array, "b n m"]:
    def log_sum(terms: Array) -> Array:
        peak = finite_part(lax.stop_gradient(terms).max(axis=1))
        return safe_log(jnp.exp(terms - peak[:, None]).sum(axis=1)) + peak

    return _by_row(log_sum, left, right)


def _log_sums_forth(left: Array, right: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    made = _log_sums(left, right)
    return made, (left, right, finite_part(made))


def _log_sums_back(known: tuple[Array, Array, Array], probs: Array) -> tuple[Array, Array]:
    """Share the probability of each sum among its terms."""
    left, right, made = known

    def step(total: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        row, sums, probs = rows
        flows = probs[:, None] * jnp.exp(row[..., None] + right - sums[:, None])
        return total + flows, flows.sum(axis=2)

    rows = jax.tree.map(lambda x: x.swapaxes(0, 1), (left, made, probs))
    of_right, of_left = lax.scan(step, jnp.zeros_like(right), rows)
    return of_left.swapaxes(0, 1), of_right


_log_product = jax.custom_vjp(_log_sums)
_log_product.defvjp(_log_sums_forth, _log_sums_back)


def _shifted(logs: Array) -> tuple[Array, Scalar]:
    peak = finite_part(lax.stop_gradient(logs).max())
    return logs - peak, peak
