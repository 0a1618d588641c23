"""Write the mean field equation of an order as text or LaTeX."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial as poly

from mfjax.methods.plefka.diagrams import Diagram, diagrams
from mfjax.methods.plefka.vertices import VARIANCE, Polynomial, vertex_polynomial

_INDICES = "ijklnpqrs"


class _Notation(NamedTuple):
    opening: str
    line: str
    closing: str
    subscript: str
    power: str
    fraction: str
    sum: str


_TEXT = _Notation(
    "atanh m_i = h_i", "\n    ", "\nwhere v = 1 - m^2", "{}_{}", "{}^{}", "{}/{}", "Σ"
)
_LATEX = _Notation(
    "\\begin{aligned}\n\\operatorname{atanh} m_{i} = {} & h_{i}",
    " \\\\\n& ",
    " \\\\\n& \\text{where } v = 1 - m^{2}\n\\end{aligned}",
    "{}_{{{}}}",
    "{}^{{{}}}",
    "\\tfrac{{{}}}{{{}}}",
    "\\sum",
)


def write_equation(order: int, latex: bool) -> str:
    """Differentiate each diagram at each kind of vertex. Sums are unrestricted, with w_ii = 0."""
    notation = _LATEX if latex else _TEXT
    lines = [
        _term(diagram, root, count, notation)
        for term in range(1, order + 1)
        for diagram in diagrams(term)
        for root, count in diagram.orbits.items()
    ]
    return notation.line.join([notation.opening, *lines]) + notation.closing


def _term(diagram: Diagram, root: int, count: int, notation: _Notation) -> str:
    others = [vertex for vertex in range(len(diagram.degrees)) if vertex != root]
    index = dict(zip([root, *others], _INDICES))
    weight, factors = diagram.weight * count, {}
    for vertex, degrees in enumerate(diagram.degrees):
        whole = np.array([0, 1], object)
        if degrees != (1,):
            whole = poly.polymul(VARIANCE, vertex_polynomial(degrees))
        scale, factors[vertex] = _factorised(
            poly.polyder(whole) if vertex == root else whole, index[vertex], notation
        )
        weight *= scale
    couplings = sorted(
        _power("w", "".join(sorted(index[a] + index[b])), power, notation)
        for (a, b), power in diagram.edges.items()
    )
    total = notation.subscript.format(notation.sum, "".join(index[vertex] for vertex in others))
    parts = [_number(abs(weight), notation), factors[root], total, *couplings]
    return _join("-" if weight < 0 else "+", *parts, *(factors[vertex] for vertex in others))


def _factorised(polynomial: Polynomial, index: str, notation: _Notation) -> tuple[int, str]:
    """Split off the constant, the powers of v and the power of m."""
    coefficients, variances = [int(c) for c in polynomial], 0
    while sum(coefficients) == 0:  # even or odd, so a root at 1 comes with one at -1
        coefficients = [sum(coefficients[k::-2]) for k in range(len(coefficients) - 2)]
        variances += 1
    lowest = next(power for power, c in enumerate(coefficients) if c)
    scale = math.gcd(*coefficients) * (1 if coefficients[-1] > 0 else -1)
    monomials = [
        _join(
            "-" if c * scale < 0 else "+",
            _join(_number(Fraction(abs(c // scale)), notation), _power("m", index, power, notation))
            or "1",
        )
        for power, c in enumerate(coefficients[lowest:])
        if c
    ]
    bracket = f"({' '.join(monomials[::-1])[2:]})" if len(monomials) > 1 else ""
    powers = _power("m", index, lowest, notation), _power("v", index, variances, notation)
    return scale, _join(*powers, bracket)


def _power(symbol: str, index: str, power: int, notation: _Notation) -> str:
    base = notation.subscript.format(symbol, index)
    return {0: "", 1: base}.get(power, notation.power.format(base, power))


def _number(value: Fraction, notation: _Notation) -> str:
    if value.denominator > 1:
        return notation.fraction.format(value.numerator, value.denominator)
    return "" if value == 1 else str(value)


def _join(*parts: str) -> str:
    return " ".join(filter(None, parts))
