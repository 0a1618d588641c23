"""Minus the mean pseudo-log-likelihood of a pairwise model, with its gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mfjax.arrays import Scalar, einsum, fusion_barrier, inner, matmul
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.sums import Rows, Shares, sum_over_rows
from mfjax.solve.scatter import gathered, scattered
from mfjax.tuning import MAX_SPLATTED


@jax.custom_jvp
def conditional_loss(model: Pairwise, rows: Rows, shares: Shares) -> Scalar:
    if model.is_sparsely_coded:
        return _by_lookups(model, rows, shares)[0]
    return sum_over_rows(partial(_block_loss, model), rows, shares)


@partial(conditional_loss.defjvp, symbolic_zeros=True)
def _conditional_loss_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    """Each block gives its gradient while it is in the cache."""
    model, rows, shares = primals
    if model.is_sparsely_coded:
        value, gradient = _by_lookups(*primals)
    else:
        value, gradient = sum_over_rows(
            partial(jax.value_and_grad(_block_loss), model), rows, shares
        )
    return value, inner(gradient.h, tangents[0].h) + inner(gradient.w, tangents[0].w)


def _block_loss(model: Pairwise, rows: Rows, shares: Shares) -> Scalar:
    fields = einsum("ri,ij->rj", model.states_of(rows), model.w) + model.h
    return (_spin_loss if model.has_spins else _state_loss)(fields, rows, shares)


def _by_lookups(model: Pairwise, rows: Rows, shares: Shares) -> tuple[Scalar, Pairwise]:
    """A row's fields are sums of rows of `w`. A few variables' columns of it fit the cache."""
    n, size = model.size, len(model.h)
    states = size // n
    count = min(n, max(1, MAX_SPLATTED // states))
    width, places = count * states, rows.astype(np.int32) + states * np.arange(n, dtype=np.int32)
    margins = (0, 0), (0, max(0, MAX_SPLATTED - width))

    def add(tile: Array, totals: tuple[Scalar, Array, Array]) -> tuple[Scalar, Array, Array]:
        # The last tile overlaps its neighbour, whose loss is not counted twice.
        first = jnp.minimum(tile * count, n - count)
        own = partial(
            lax.dynamic_slice_in_dim, start_index=first * states, slice_size=width, axis=-1
        )
        fields = gathered(jnp.pad(own(model.w), margins), places)[:, :width] + own(model.h)
        seen = lax.dynamic_slice_in_dim(rows, first, count, axis=1)
        losses, slopes = _state_terms(fields, seen, shares)
        loss = jnp.sum(losses, where=first + jnp.arange(count) >= tile * count)
        sums = scattered(size, places, None, fusion_barrier(jnp.pad(slopes, margins)))[:, :width]
        put = partial(lax.dynamic_update_slice_in_dim, start_index=first * states, axis=0)
        return totals[0] + loss, put(totals[1], slopes.sum(axis=0)), put(totals[2], sums.T)

    zeros = jnp.zeros_like(shares[0]), jnp.zeros_like(model.h), jnp.zeros_like(model.w)
    value, h, w = lax.fori_loop(0, -(-n // count), add, zeros)
    return value, model.unchecked(h=h, w=w)  # transposed, which a symmetric change cannot tell


def _state_terms(fields: Rows, rows: Rows, shares: Shares) -> tuple[Rows, Rows]:
    """Return each value's loss, and the slopes in the fields."""
    logs = jax.nn.log_softmax(fields.reshape(*rows.shape, -1))
    is_seen = rows[..., None] == np.arange(logs.shape[-1], dtype=rows.dtype)
    # A completion that the model forbids counts nothing.
    losses = -shares[:, None] * jnp.where(is_seen & (shares[:, None, None] > 0), logs, 0).sum(
        axis=2
    )
    return losses, shares[:, None] * (jnp.exp(logs) - is_seen).reshape(fields.shape)


@jax.custom_jvp
def _state_loss(fields: Rows, rows: Rows, shares: Shares) -> Scalar:
    return _state_terms(fields, rows, shares)[0].sum()


@partial(_state_loss.defjvp, symbolic_zeros=True)
def _state_loss_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    losses, slopes = _state_terms(*primals)
    return losses.sum(), inner(slopes, tangents[0])


@jax.custom_jvp
def _spin_loss(fields: Rows, rows: Rows, shares: Shares) -> Scalar:
    """Σ shares * ln(1 + exp(-2 s f)), whose value and gradient come from one tanh."""
    size = jnp.abs(fields)
    losses = size - rows * fields + jnp.log(2 / (1 + jnp.abs(jnp.tanh(fields))))
    return matmul(shares, losses).sum()


@partial(_spin_loss.defjvp, symbolic_zeros=True)
def _spin_loss_jvp(primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    fields, rows, shares = primals
    return _spin_loss(*primals), inner(shares[:, None] * (jnp.tanh(fields) - rows), tangents[0])
