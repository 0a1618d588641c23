"""The polynomial V(m) that each vertex of a diagram carries, with exact integer coefficients.

Let K(λ) be the centred cumulant function of one spin, and let block b of the vertex have degree
d_b and a marker t_b with t_b² = 0. V is the coefficient of t_1 ⋯ t_r in
F(λ) = K(λ) + Σ_A t_A K⁽ᵈᴬ⁾(λ) at its stationary point λ*. Every cumulant is a multiple of
v = 1 - m², so all the polynomials here are divided by v.
"""

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.polynomial import polynomial as poly

Degrees = tuple[int, ...]
Polynomial = np.ndarray  # of Python integers, lowest power first

VARIANCE = np.array([1, 0, -1], object)


@cache
def vertex_polynomial(degrees: Degrees) -> Polynomial:
    """Return V / v. F is stationary, so its derivative in t_1 ignores the change of λ*."""
    first, *others = degrees
    terms = (_shifted(first + sum(chosen), rest) for chosen, rest in _splits(tuple(others)))
    return _total(terms)


@cache
def _cumulant(order: int) -> Polynomial:
    if order == 2:
        return np.array([1], object)
    return poly.polyder(poly.polymul(VARIANCE, _cumulant(order - 1)))


@cache
def _shifted(order: int, blocks: Degrees) -> Polynomial:
    """The coefficient of the blocks' markers in K⁽ᵒʳᵈᵉʳ⁾(λ*), by the chain rule."""
    if not blocks:
        return _cumulant(order)
    return _total(
        poly.polymul(_stationary((blocks[0], *chosen)), _shifted(order + 1, rest))
        for chosen, rest in _splits(blocks[1:])
    )


@cache
def _stationary(blocks: Degrees) -> Polynomial:
    """The coefficient of the blocks' markers in λ*, which cancels the other terms of F'(λ*)."""
    marked = (_shifted(1 + sum(chosen), rest) for chosen, rest in _splits(blocks) if chosen)
    unmarked = (
        poly.polymul(_stationary((blocks[0], *chosen)), _shifted(2, rest))
        for chosen, rest in _splits(blocks[1:])
        if rest
    )
    return -_total(itertools.chain(marked, unmarked))


def _splits(blocks: Degrees) -> Iterator[tuple[Degrees, Degrees]]:
    for picks in itertools.product((True, False), repeat=len(blocks)):
        yield (
            tuple(block for block, picked in zip(blocks, picks) if picked),
            tuple(block for block, picked in zip(blocks, picks) if not picked),
        )


def _total(terms: Iterator[Polynomial]) -> Polynomial:
    total = np.array([0], object)
    for term in terms:
        total = poly.polyadd(total, term)
    return total
