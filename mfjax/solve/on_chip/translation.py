"""Evaluate a member's jaxpr inside a kernel, in the few operations that Mosaic GPU has.

So any free energy runs there as it is written, if its arrays have at most two axes over the spins.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from mfjax.solve.on_chip.warpgroup import Matrix, Squares, Value, Warpgroup, rank

Shape = tuple[int, ...]
Program = Any  # a jaxpr, with or without constants

CALLS = {
    **dict.fromkeys(["jit", "remat2", "checkpoint", "mfjax_whole"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
UNCHANGED = {"copy", "copy_p", "optimization_barrier", "reshape", "squeeze", "stop_gradient"}
NATIVE = {
    *("abs", "add", "and", "convert_element_type", "cos", "div", "eq", "erf", "exp", "exp2", "ge"),
    *("gt", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "or", "rsqrt", "select_n", "sign"),
    *("sin", "sqrt", "square", "sub", "tanh", "xor"),
}
REWRITTEN: dict[str, Callable] = {
    "add_any": jnp.add,
    "atanh": lambda x: jnp.log((1 + x) / (1 - x)) / 2,
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "expm1": lambda x: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "integer_pow": lambda x, y: _power(x, y) if y >= 0 else 1 / _power(x, -y),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": lambda x: jnp.log(1 + x),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "not": lambda x: x ^ True,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "sinh": lambda x: (jnp.exp(x) - jnp.exp(-x)) / 2,
}
REDUCTIONS: dict[str, tuple[Callable, float]] = {
    "reduce_sum": (jnp.sum, 0.0),
    "reduce_max": (jnp.max, -np.inf),
    "reduce_min": (jnp.min, np.inf),
    "reduce_or": (jnp.max, 0.0),
    "reduce_and": (jnp.min, 1.0),
}


def rank_of(shape: Shape, size: int) -> int:
    """Count the axes over the spins. Those of length 1 are left out of every value."""
    long = [length for length in shape if length != 1]
    if long not in ([], [size], [size, size]):
        raise _refusal(f"an array of shape {shape}, on {size} spins")
    return len(long)


def constants(program: Program) -> Iterator[Array]:
    """Yield the arrays that a program holds, which a kernel can only be passed."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    yield from getattr(program, "consts", ())
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, Literal) and np.ndim(atom.val))
    for inner in jax.tree.leaves([list(equation.params.values()) for equation in jaxpr.eqns]):
        if hasattr(inner, "eqns"):
            yield from constants(inner)


class Translation:
    def __init__(self, chip: Warpgroup, known: dict[int, Value]) -> None:
        self.chip, self.known = chip, known  # the `constants`, by their identity

    def run(self, program: Program, *arguments: Value) -> list[Value]:
        jaxpr: Any = getattr(program, "jaxpr", program)
        inputs = [*(self.known[id(array)] for array in getattr(program, "consts", ())), *arguments]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs))

        def read(atom: Any) -> Any:
            if not hasattr(atom, "val"):
                return values[atom]
            if atom.aval.shape:
                return self.known[id(atom.val)]
            return np.asarray(atom.val, atom.aval.dtype)[()]

        for equation in _needed(jaxpr):
            answer = self._apply(equation, *map(read, equation.invars))
            answers = answer if isinstance(answer, list) else [answer]
            values.update(zip(equation.outvars, answers))
        return list(map(read, jaxpr.outvars))

    def filled(self, values: Sequence[Value], like: Sequence[Any]) -> list:
        ranks = (rank_of(atom.aval.shape, self.chip.size) for atom in like)
        return list(map(self.chip.filled, values, ranks))

    def _apply(self, equation: JaxprEqn, *operands: Value) -> Value | list[Value]:
        name, params = equation.primitive.name, equation.params
        shapes = [atom.aval.shape for atom in equation.invars]  # type: ignore[attr-defined]
        answer: Any = equation.outvars[0].aval
        answer_rank = rank_of(answer.shape, self.chip.size)
        if name in CALLS:
            return self.run(params[CALLS[name]], *operands)
        if name in UNCHANGED:
            return list(operands)
        if name == "integer_pow" and params["y"] == 2 and isinstance(operands[0], Matrix):
            return Squares(operands[0])
        if name in NATIVE or name in REWRITTEN:
            function = partial(equation.primitive.bind, **params)
            if name in REWRITTEN:
                function = partial(REWRITTEN[name], **{"y": params["y"]} if "y" in params else {})
            spread = (
                self._spread(x, s, answer.shape, range(len(s))) for x, s in zip(operands, shapes)
            )
            return self._elementwise(function, *spread)
        if name in REDUCTIONS:
            return self._reduced(name, operands[0], shapes[0], params["axes"])
        match name:
            case "broadcast_in_dim":
                axes = params["broadcast_dimensions"]
                return self._spread(operands[0], shapes[0], answer.shape, axes)
            case "transpose":
                axes = np.argsort(params["permutation"]).tolist()
                return self._spread(operands[0], shapes[0], answer.shape, axes)
            case "iota" if answer.shape[params["dimension"]] == 1:
                return answer.dtype.type(0)
            case "iota":
                rows = jax.tree.map(
                    lambda x: x.astype(answer.dtype), self.chip.indices(answer_rank)
                )
                return rows if math.prod(answer.shape[: params["dimension"]]) == 1 else rows.T
            case "dot_general":
                return self._product(operands, shapes, *params["dimension_numbers"])
            case "platform_index":
                fits = (names is None or "cuda" in names for names in params["platforms"])
                return np.int32(list(fits).index(True))  # type: ignore[return-value]
            case "cond":
                return self._either(params["branches"], *operands)
            case "while":
                return self._loop(equation, operands)
        raise _refusal(f"the operation `{name}`")

    def _elementwise(self, function: Callable, *operands: Value) -> Value:
        highest = max(map(rank, operands))
        return jax.tree.map(function, *(self.chip.filled(x, highest) for x in operands))

    def _spread(self, value: Value, shape: Shape, goal: Shape, places: Sequence[int]) -> Value:
        """Broadcast to `goal`, with each axis going to its place."""
        own = [place for place, length in zip(places, shape) if length != 1]
        if isinstance(value, Matrix | Squares):
            return value if own[0] < own[1] else value.T
        if rank(value) < 1 or rank_of(goal, self.chip.size) == 1:
            return value
        rows = self.chip.by_rows(value)
        return rows if math.prod(goal[: own[0]]) == 1 else rows.T

    def _reduced(self, name: str, value: Value, shape: Shape, axes: Sequence[int]) -> Value:
        long = [axis for axis, length in enumerate(shape) if length != 1]
        if not (chosen := [axis for axis in long if axis in axes]):
            return value
        full = self.chip.filled(value, len(long))
        if isinstance(full, Matrix):
            full = full.straight if long[1] in chosen else full.transposed
        numbers = full.astype(jnp.float32)
        for _ in chosen:
            numbers = self.chip.reduced(*REDUCTIONS[name], numbers)
        return numbers != 0 if full.dtype == bool else numbers.astype(full.dtype)

    def _product(
        self, operands: Sequence, shapes: list[Shape], summed: tuple, shared: tuple
    ) -> Value:
        """Spread both sides over all the axes, which end in the summed ones."""
        free = [
            [axis for axis in range(len(shape)) if axis not in (*summed[side], *shared[side])]
            for side, shape in enumerate(shapes)
        ]
        kept = [(0, axis) for axis in (*shared[0], *free[0])] + [(1, axis) for axis in free[1]]
        every = kept + [(0, axis) for axis in summed[0]]
        goal = tuple(shapes[side][axis] for side, axis in every)
        twins = {(1, b): (0, a) for a, b in zip((*summed[0], *shared[0]), (*summed[1], *shared[1]))}
        rank_of(goal, self.chip.size)

        def spread(side: int) -> Value:
            axes = ((side, axis) for axis in range(len(shapes[side])))
            places = [every.index(twins.get(axis, axis)) for axis in axes]
            return self._spread(operands[side], shapes[side], goal, places)

        terms, other = sorted(map(spread, (0, 1)), key=lambda side: isinstance(side, Squares))
        for factor in [other.root] * 2 if isinstance(other, Squares) else [other]:
            terms = self._elementwise(jnp.multiply, terms, factor)
        return self._reduced("reduce_sum", terms, goal, range(len(kept), len(every)))

    def _either(self, branches: Sequence[Program], index: Any, *operands: Value) -> list[Value]:
        if isinstance(index, np.generic):
            return self.run(branches[int(index)], *operands)
        chosen, *others = (self.run(branch, *operands) for branch in branches)
        for number, values in enumerate(others, 1):
            chosen = list(
                map(partial(self._elementwise, jnp.where, index == number), values, chosen)
            )
        return chosen

    def _loop(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        params, filled = equation.params, partial(self.filled, like=equation.outvars)
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def with_flags(state: list[Value]) -> tuple[Array, list[Value]]:
            (flags,) = self.run(params["cond_jaxpr"], *operands[:first], *state)
            return self.chip.filled(flags, 0), state

        def step(carry: tuple[Array, list[Value]]) -> tuple[Array, list[Value]]:
            running, old = carry
            new = self.run(params["body_jaxpr"], *operands[first:second], *old)
            return with_flags(
                filled([*map(partial(self._elementwise, jnp.where, running), new, old)])
            )

        start = with_flags(filled(operands[second:]))
        return lax.while_loop(lambda carry: self.chip.any_member(carry[0]), step, start)[1]


def _needed(jaxpr: Program) -> list[JaxprEqn]:
    """Leave out what no answer depends on, such as the model's constant."""
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _power(base: Array, exponent: int) -> Array:
    return reduce(jnp.multiply, [base] * exponent) if exponent else jnp.ones_like(base)


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"OnChip() cannot run this method, which uses {what}. It has arithmetic, sums, and "
        "products of a matrix with a vector. Leave out `solver`."
    )
