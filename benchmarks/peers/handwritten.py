"""What a JAX user writes today: a damped loop for each equation, run to 1e-5."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import log_softmax, logsumexp, sigmoid, softmax
from jax.ops import segment_sum


def settle(update, start, rate=0.5):
    def step(state):
        change = update(state[0]) - state[0]
        return state[0] + rate * change, jnp.max(jnp.abs(change)), state[2] + 1

    first = start, jnp.ones((), start.dtype), 0
    return lax.while_loop(lambda state: (state[1] > 1e-5) & (state[2] < 5000), step, first)[0]


def batched(function):
    """Return each way to map it over a batch, of which the fastest counts."""

    def in_chunks(*arrays):
        # With a remainder, two batched LAPACK calls could run at once, and deadlock.
        widths = range(max(2, 2**16 // arrays[-1][0].size), 0, -1)
        width = next(width for width in widths if len(arrays[0]) % width == 0)
        return lax.map(lambda member: function(*member), arrays, batch_size=width)

    def in_turn(*arrays):
        return lax.map(lambda member: function(*member), arrays)

    # An accelerator would wait for the host at every step of every chunk.
    pieces = [in_chunks, in_turn] if jax.default_backend() == "cpu" else []
    return [jax.jit(mapped) for mapped in (*pieces, jax.vmap(function))]


def full_precision():
    """The CPU has it anyway, and newer JAX is slower there if it is asked for."""
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


def naive(h, w):
    return settle(lambda m: jnp.tanh(h + w @ m), jnp.tanh(h))


def tap_update(h, w, squares, m):
    return jnp.tanh(h + w @ m - m * (squares @ (1 - m**2)))


def tap(h, w):
    return settle(partial(tap_update, h, w, w * w), jnp.tanh(h))


def clamped_tap(h, w):
    def branch(fixed):
        field, rest = h[4:] + fixed @ w[:4, 4:], w[4:, 4:]
        m = tap(field, rest)
        entropy = jnp.sum(jax.scipy.special.entr(jnp.stack([1 + m, 1 - m]) / 2))
        m, v = jnp.append(fixed, m), 1 - m**2
        return m, entropy + h @ m + m @ w @ m / 2 + v @ rest**2 @ v / 4

    means, log_z = jax.vmap(branch)(all_spins(4, h.dtype))
    return softmax(log_z) @ means


def all_spins(n, dtype):
    return (2 * (jnp.arange(2**n)[:, None] >> jnp.arange(n) & 1) - 1).astype(dtype)


def unrolled_tap(steps, h, w):
    def step(m, _):
        return (m + tap_update(h, w, w * w, m)) / 2, None

    return lax.scan(step, jnp.tanh(h), length=steps)[0]


def tap_covariance(h, w):
    m = tap(h, w)
    own = 1 / (1 - m**2) + w**2 @ (1 - m**2)
    return jnp.linalg.inv(jnp.diag(own) - w - 2 * w**2 * jnp.outer(m, m))


def third_order(h, w):
    def terms(m):
        v, loop = 1 - m**2, w * (1 - m**2)
        pairs = m @ w @ m / 2 + v @ w**2 @ v / 4 + (m * v) @ w**3 @ (m * v) / 3
        return pairs + jnp.sum(loop @ loop * loop.T) / 6

    return settle(lambda m: jnp.tanh(h + jax.grad(terms)(m)), jnp.tanh(h))


def expectation_propagation(h, w):
    def update(sites):
        covariance = jnp.linalg.inv(jnp.diag(sites[0]) - w)
        mean, variance = covariance @ sites[1], jnp.diagonal(covariance)
        m = jnp.tanh(h + mean / variance - sites[1])
        change = jnp.stack([1 / (1 - m**2) - 1 / variance, m / (1 - m**2) - mean / variance])
        return sites + change

    sites = settle(update, jnp.stack([1 + jnp.abs(w).sum(axis=1), 0 * h]))
    return jnp.linalg.solve(jnp.diag(sites[0]) - w, sites[1])


def dense_propagation(h, w):
    slopes = jnp.tanh(w)

    def update(messages):
        return jnp.arctanh(slopes * jnp.tanh((h + messages.sum(axis=0))[:, None] - messages.T))

    return jnp.tanh(h + settle(update, 0 * w, 1).sum(axis=0))


def sparse_tap(h, edges, w):
    source, target, w = edges.T.ravel(), edges[:, ::-1].T.ravel(), jnp.tile(w, 2)

    def update(m):
        pull = w * m[source] - m[target] * w**2 * (1 - m[source] ** 2)
        return jnp.tanh(h + segment_sum(pull, target, len(h)))

    return settle(update, jnp.tanh(h))


def sparse_propagation(h, edges, w, chances=1.0):
    slopes = jnp.tanh(w / chances)

    def field(messages):
        return h + segment_sum((chances * messages).ravel(), edges.T.ravel(), len(h))

    def update(messages):
        return jnp.arctanh(slopes * jnp.tanh(field(messages)[edges.T] - messages)[::-1])

    return jnp.tanh(field(settle(update, jnp.zeros((2, len(w)), w.dtype), 1)))


def triples_naive(h, triples, w):
    force = jax.grad(lambda m: w @ m[triples].prod(axis=1))
    return settle(lambda m: jnp.tanh(h + force(m)), jnp.tanh(h))


def rbm_naive(visible_bias, hidden_bias, w):
    hidden = settle(
        lambda u: sigmoid(hidden_bias + sigmoid(visible_bias + w @ u) @ w), sigmoid(hidden_bias), 1
    )
    return jnp.append(sigmoid(visible_bias + w @ hidden), hidden)


def potts_mean_field(order, h, w):
    w = w.swapaxes(1, 2)

    def terms(q):
        pulls = jnp.einsum("iajb,jb->iaj", w, q)
        means = jnp.einsum("iaj,ia->ij", pulls, q)
        squares = jnp.einsum("ia,iajb,jb->", q, w**2, q) + jnp.sum(means**2)
        second = squares / 4 - jnp.einsum("iaj,ia->", pulls**2, q) / 2
        return means.sum() / 2 + (second if order == 2 else 0)

    return settle(lambda q: softmax(h + jax.grad(terms)(q)), softmax(h))


def table_propagation(h, edges, tables):
    def field(messages):
        return h + segment_sum(messages.reshape(-1, h.shape[1]), edges.T.ravel(), len(h))

    def update(messages):
        first, second = field(messages)[edges.T] - messages
        sent = logsumexp(tables + second[:, None], 2), logsumexp(tables + first[..., None], 1)
        return log_softmax(jnp.stack(sent))

    return softmax(field(settle(update, jnp.zeros((2, *tables.shape[:2]), h.dtype), 1)))


def weighted_propagation(h, edges, w, table):
    return table_propagation(h, edges, w[:, None, None] * table)


def grid_mean_field(h, across, down, table):
    def update(q):
        sent, heard = q @ table, q @ table.T
        field = h.at[:, 1:].add(across * sent[:, :-1]).at[:, :-1].add(across * heard[:, 1:])
        return softmax(field.at[1:].add(down * sent[:-1]).at[:-1].add(down * heard[1:]))

    return settle(update, softmax(h), 1).reshape(-1, len(table))


def chain_log_z(h, is_real, table):
    def step(logs, site):
        return jnp.where(site[1], logsumexp(logs[:, None] + table, 0) + site[0], logs), None

    return logsumexp(lax.scan(step, h[0], (h[1:], is_real[1:]))[0])


def dense_crf(h, features, w):
    """Five steps, with the kernels made anew a block of rows at a time, so that they fit."""

    def sums(points, rows):
        def of_point(point):
            return jnp.exp(-sum((a - b) ** 2 for a, b in zip(point, points.T)) / 2) @ rows

        return lax.map(of_point, points, batch_size=64)

    sides = [lax.rsqrt(sums(points, jnp.ones_like(h[:, :1]))) for points in features]

    def step(_, q):
        terms = (x * s * (sums(f, s * q) - s * q) for x, s, f in zip(w, sides, features))
        return softmax(h + sum(terms))

    return lax.fori_loop(0, 5, step, softmax(h))


def permanent_propagation(weights):
    def reply(odds, axis):
        return 1 / (odds.sum(axis, keepdims=True) - odds)

    def update(logs):
        logs = jnp.log(reply(weights * reply(weights * jnp.exp(logs), 1), 0))
        return logs - logs.mean()

    odds = weights * jnp.exp(settle(update, 0 * weights, 1))
    return odds / odds.sum(axis=1, keepdims=True)


def enumeration(h, w):
    spins = all_spins(len(h), h.dtype)
    return softmax(spins @ h + jnp.sum(spins @ w * spins, axis=1) / 2) @ spins


def strip(columns, h, edges, w):
    """Exact means of a grid, by summing out one spin at a time from a table over a row."""
    h, (across, down) = h.reshape(-1, columns), jnp.split(w, [len(h) - len(h) // columns])
    across = jnp.pad(across.reshape(len(h), -1), ((0, 0), (1, 0)))
    down, s = jnp.pad(down.reshape(-1, columns), ((1, 0), (0, 0))), jnp.array([-1, 1], h.dtype)

    def add_row(table, row):
        for c in range(columns):
            table = table.reshape(-1, 2 if c else 1, 2, 2 ** (columns - c - 1))
            pull = row[2][c] * s[:, None]
            table = jnp.logaddexp(table[:, :, :1] - pull, table[:, :, 1:] + pull)
            table += (row[0][c] + (row[1][c] * s[:, None, None] if c else 0)) * s[:, None]
        return table.ravel() - lax.stop_gradient(table.max()), None

    def log_z(h):
        return logsumexp(lax.scan(add_row, jnp.zeros(2**columns, h.dtype), (h, across, down))[0])

    return jax.grad(log_z)(h).ravel()


def dense_chains(count, sweeps, h, w):
    def update(spins, inputs):
        i, key = inputs
        up = jax.random.bernoulli(key, sigmoid(2 * (h[i] + w[i] @ spins)))
        return spins.at[i].set(2 * up.astype(h.dtype) - 1), None

    steps = (
        jnp.tile(jnp.arange(len(h)), sweeps),
        jax.random.split(jax.random.key(0), sweeps * len(h)),
    )
    return lax.scan(update, jnp.ones((len(h), count), h.dtype), steps)[0].T


def sparse_chains(count, sweeps, colours, h, edges, w):
    source, target, w = edges.T.ravel(), edges[:, ::-1].T.ravel(), jnp.tile(w, 2)[:, None]

    def sweep(spins, key):
        noise = jax.random.uniform(key, spins.shape, h.dtype, -1)
        for colour in 0, 1:
            up = noise < jnp.tanh(h[:, None] + segment_sum(w * spins[source], target, len(h)))
            spins = jnp.where(colours[:, None] == colour, 2 * up.astype(h.dtype) - 1, spins)
        return spins, None

    keys = jax.random.split(jax.random.key(0), sweeps)
    return lax.scan(sweep, jnp.ones((len(h), count), h.dtype), keys)[0].T


def tap_inversion(mean, covariance):
    precision = jnp.linalg.inv(covariance) * (1 - jnp.eye(len(mean), dtype=mean.dtype))
    return -2 * precision / (1 + jnp.sqrt(1 - 8 * jnp.outer(mean, mean) * precision))
