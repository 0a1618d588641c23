"""Brute force in NumPy. Nothing here imports mfjax."""

import itertools

import numpy as np
from scipy.spatial.distance import cdist


def glass(n, beta, batch=(), seed=0, field=0.3, dtype=np.float64):
    rng = np.random.default_rng(seed)
    w = np.triu(rng.normal(0, beta / np.sqrt(n), (*batch, n, n)), 1)
    return rng.normal(0, field, (*batch, n)).astype(dtype), (w + w.mT).astype(dtype)


def grid_edges(rows, columns):
    index = np.arange(rows * columns).reshape(rows, columns)
    across = np.stack([index[:, :-1].ravel(), index[:, 1:].ravel()], axis=1)
    return np.concatenate([across, np.stack([index[:-1].ravel(), index[1:].ravel()], axis=1)])


def dense(n, edges, values):
    w = np.zeros((n, n))
    w[tuple(np.transpose(edges))] = values
    return w + w.T


def all_spins(n):
    return np.array(list(itertools.product([-1.0, 1.0], repeat=n)))


def pair_energy(w):
    spins = all_spins(len(w))
    return 0.5 * np.sum(spins @ w * spins, axis=1)


def set_energy(n, terms):
    spins = all_spins(n)
    return sum(spins[:, np.asarray(sets)].prod(axis=2) @ weights for sets, weights in terms)


class Enumerated:
    """The distribution with fields h, whose interactions have `energy` in each state."""

    def __init__(self, h, energy, evidence=None):
        self.spins = all_spins(len(h))
        weight = np.exp(self.spins @ h + energy)
        if evidence is not None:
            weight = weight * ~(self.spins == -np.asarray(evidence)).any(axis=1)
        self.log_z, self.p = np.log(weight.sum()), weight / weight.sum()
        self.mean = self.p @ self.spins
        self.centred = self.spins - self.mean
        self.covariance = self.centred.T * self.p @ self.centred

    def third_cumulant(self):
        return np.einsum("s,si,sj,sk->ijk", self.p, *[self.centred] * 3)


def ising(h, w, evidence=None):
    return Enumerated(h, pair_energy(w), evidence)


def taylor_terms(mean, energy, order, radius=0.3, points=48):
    """The coefficients of -φ(mean; α energy), by a Fourier transform over complex α."""
    values = []
    for alpha in radius * np.exp(2j * np.pi * np.arange(points) / points):
        h = np.arctanh(mean).astype(complex)
        for _ in range(30):
            exact = Enumerated(h, alpha * energy)
            h = h - np.linalg.solve(exact.covariance, exact.mean - mean)
        values.append(exact.log_z - h @ mean)
    return (np.fft.fft(values).real / points / radius ** np.arange(points))[: order + 1]


def naive_map(h, w, m):
    return np.tanh(h + np.einsum("...ij,...j->...i", w, m))


def tap_map(h, w, m):
    return naive_map(h - m * np.einsum("...ij,...j->...i", w**2, 1 - m**2), w, m)


def stability(w, m, order):
    """The least eigenvalue of the naive or TAP Hessian, scaled to stay finite."""
    v, eye = 1 - m**2, np.eye(m.shape[-1])
    a = w.copy()
    if order == 2:
        a += 2 * w**2 * m[..., None] * m[..., None, :] - eye * (w**2 @ v[..., None])
    return np.linalg.eigvalsh(eye - np.sqrt(v[..., None] * v[..., None, :]) * a)[..., 0]


def ising_propagation(h, w, sweeps=500):
    """Means by damped belief propagation."""
    message = np.zeros_like(w)
    for _ in range(sweeps):
        cavity = (h + message.sum(axis=0))[:, None] - message.T
        message += 0.5 * (np.arctanh(np.tanh(w) * np.tanh(cavity)) - message)
    return np.tanh(h + message.sum(axis=0))


def slope(function, point, direction, step=1e-5):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def random_factors(cardinalities, scopes, strength=1.0, zeros=0.0, seed=0):
    """Log-tables, in which state 0 of every variable at once is always possible."""
    rng, factors = np.random.default_rng(seed), []
    for scope in scopes:
        table = np.array(rng.normal(0, strength, [cardinalities[v] for v in scope]))
        table.flat[1:] = np.where(rng.random(table.size - 1) < zeros, -np.inf, table.flat[1:])
        factors.append((scope, table))
    return factors


class Joint:
    """The whole table of a factor graph."""

    def __init__(self, cardinalities, factors, evidence=None):
        self.states = np.indices(cardinalities)
        self.energy = sum(np.asarray(t)[tuple(self.states[list(s)])] for s, t in factors)
        self.energy = np.broadcast_to(self.energy, cardinalities).copy()
        for variable, state in enumerate([] if evidence is None else evidence):
            if not np.isnan(state):
                self.energy[self.states[variable] != state] = -np.inf
        weight = np.exp(self.energy - self.energy.max())
        self.log_z, self.p = self.energy.max() + np.log(weight.sum()), weight / weight.sum()
        self.indicators = self.states.reshape(len(cardinalities), -1, 1) == np.arange(
            max(cardinalities)
        )
        self.marginals = np.einsum("s,isk->ik", self.p.ravel(), self.indicators)

    def marginal(self, scope):
        return np.einsum(self.p, range(self.p.ndim), list(scope))

    def covariance(self):
        centred = self.indicators - self.marginals[:, None]
        return np.einsum("s,isa,jsb->ijab", self.p.ravel(), centred, centred)

    def second_order_value(self, q):
        """Entropy + T_1 + T_2 at the factorised q, with the additive fit by least squares."""
        weight = np.prod([q[i][states.ravel()] for i, states in enumerate(self.states)], axis=0)
        energy, root = self.energy.ravel(), np.sqrt(weight)
        features = np.hstack(self.indicators) * root[:, None]
        left = root * energy - features @ np.linalg.lstsq(features, root * energy)[0]
        return weight @ (energy - np.log(weight)) + left @ left / 2


def matchings(weights, perfect):
    """Return Z and the probability of each edge."""
    rows, columns = weights.shape
    total, edges = 0.0, np.zeros(weights.shape)
    for choice in itertools.product(range(-1, columns), repeat=rows):
        pairs = [(row, column) for row, column in enumerate(choice) if column >= 0]
        if len({c for _, c in pairs}) == len(pairs) >= perfect * min(rows, columns):
            weight = np.prod([weights[pair] for pair in pairs])
            total += weight
            for pair in pairs:
                edges[pair] += weight
    return total, edges / total


def rbm(visible, hidden, seed=0, strength=0.7):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(0, 0.5, visible),
        rng.normal(0, 0.5, hidden),
        rng.normal(0, strength, (visible, hidden)),
    )


def rbm_joint(a, b, w, evidence=None):
    factors = [((i,), [0, bias]) for i, bias in enumerate([*a, *b])]
    factors += [((i, len(a) + j), [[0, 0], [0, value]]) for (i, j), value in np.ndenumerate(w)]
    return Joint([2] * (len(a) + len(b)), factors, evidence)


def dbm(sizes, seed=0, strength=0.7):
    rng = np.random.default_rng(seed)
    biases = [rng.normal(0, 0.5, size) for size in sizes]
    return biases, [rng.normal(0, strength, shape) for shape in itertools.pairwise(sizes)]


def dbm_joint(biases, matrices, evidence=None):
    factors, first = [((i,), [0, bias]) for i, bias in enumerate(np.concatenate(biases))], 0
    for w in matrices:
        for (i, j), value in np.ndenumerate(w):
            factors.append(((first + i, first + len(w) + j), [[0, 0], [0, value]]))
        first += len(w)
    return Joint([2] * sum(map(len, biases)), factors, evidence)


def draw(exact, count, seed=0):
    return np.random.default_rng(seed).choice(exact.spins, count, p=exact.p)


def potts(n, q, strength=0.5, seed=0):
    rng = np.random.default_rng(seed)
    w = rng.normal(0, strength, (n, n, q, q)) * np.tri(n, k=-1)[..., None, None]
    return rng.normal(0, 0.5, (n, q)), w + w.transpose(1, 0, 3, 2)


def potts_factors(h, w):
    pairs = itertools.combinations(range(len(h)), 2)
    return [((i,), row) for i, row in enumerate(h)] + [(pair, w[pair]) for pair in pairs]


def potts_joint(h, w, evidence=None):
    return Joint([h.shape[1]] * len(h), potts_factors(h, w), evidence)


def draw_states(joint, count, seed=0):
    codes = np.random.default_rng(seed).choice(joint.p.size, count, p=joint.p.ravel())
    return np.transpose(np.unravel_index(codes, joint.p.shape))


def zero_sum(w):
    w = w - w.mean(axis=-1, keepdims=True)
    return w - w.mean(axis=-2, keepdims=True)


def mean_field_dca(rows, q, identity=0.8, pseudocount=0.5):
    """Morcos et al. (2011), with the last state as the reference. Returns weights, f and w."""
    n, x = rows.shape[1], np.eye(q)[rows]
    weights = 1 / np.array([np.sum((rows == row).mean(axis=1) >= identity) for row in rows])
    single = (1 - pseudocount) * np.einsum("m,mia->ia", weights, x) / weights.sum()
    single += pseudocount / q
    pair = (1 - pseudocount) * np.einsum("m,mia,mjb->iajb", weights, x, x) / weights.sum()
    pair += pseudocount / q**2
    for i in range(n):
        pair[i, :, i] = np.diag(single[i])
    covariance = (pair - np.multiply.outer(single, single))[:, :-1, :, :-1]
    w = np.zeros((n, q, n, q))
    w[:, :-1, :, :-1] = -np.linalg.inv(covariance.reshape(n * (q - 1), -1)).reshape(
        covariance.shape
    )
    return weights, single, w.transpose(0, 2, 1, 3) * (1 - np.eye(n))[..., None, None]


def corrected_norms(w):
    norms, n = np.linalg.norm(zero_sum(w), axis=(2, 3)), len(w)
    means = norms.sum(axis=0) / (n - 1)
    return (norms - np.outer(means, means) / means.mean()) * (1 - np.eye(n))


def direct_information(table, left, right):
    joint = np.exp(table)
    for _ in range(2000):
        joint *= (left / joint.sum(axis=1))[:, None]
        joint *= right / joint.sum(axis=0)
    return np.sum(joint * np.log(joint / np.outer(left, right)))


def strip_log_z(h, w, rows, columns):
    """ln Z of a grid with `grid_edges`, by passing a vector over the states of one row."""
    spins, h = all_spins(columns), h.reshape(rows, columns)
    across, down = np.split(w, [rows * (columns - 1)])
    across, down, total = across.reshape(rows, -1), down.reshape(-1, columns), 0
    vector = np.ones(len(spins))
    for row in range(rows):
        vector = vector @ np.exp(spins * down[row - 1] @ spins.T) if row else vector
        vector *= np.exp(spins @ h[row] + (spins[:, 1:] * spins[:, :-1]) @ across[row])
        total, vector = total + np.log(vector.sum()), vector / vector.sum()
    return total


def expectation_consistent(h, w, sweeps=300):
    """Means by expectation propagation, one site at a time (Opper and Winther 2005)."""
    precision, shift = 1 + np.abs(w).sum(axis=1), np.zeros(len(h))
    for i in list(range(len(h))) * sweeps:
        covariance = np.linalg.inv(np.diag(precision) - w)
        mean, variance = covariance[i] @ shift, covariance[i, i]
        cavity = mean / variance - shift[i]
        m = np.tanh(h[i] + cavity)
        precision[i] += 0.5 * (1 / (1 - m**2) - 1 / variance)
        shift[i] += 0.5 * (m / (1 - m**2) - mean / variance)
    return np.linalg.solve(np.diag(precision) - w, shift)


def curie_weiss_mean(h, coupling):
    """Equal couplings are a Gaussian average over one field that all the spins share."""
    shared = np.linspace(-6, 6, 6001)
    fields = h + shared[:, None]
    logs = np.logaddexp(fields, -fields).sum(axis=1) - shared**2 / (2 * coupling)
    return np.average(np.tanh(fields), axis=0, weights=np.exp(logs - logs.max()))


def two_modes(rows, columns, share, noise, seed=0):
    """Noisy copies of a pattern, and with probability `share` of its opposite."""
    rng = np.random.default_rng(seed)
    pattern = (rng.random((rows, 1)) < share) ^ (rng.random(columns) < 0.5)
    return pattern ^ (rng.random((rows, columns)) < noise)


def low_rank(patterns, w):
    return (patterns.T * w) @ patterns * (1 - np.eye(patterns.shape[1]))


def parity_propagation(h, sets, w, steps, damping=0):
    """Return the means after some flooding steps of the tanh rule."""
    messages, field = np.zeros(sets.shape), h
    for _ in range(steps):
        others = np.tanh(field[sets] - messages)[:, None] ** (1 - np.eye(sets.shape[1]))
        new = np.arctanh(np.tanh(w)[:, None] * others.prod(axis=2))
        messages = damping * messages + (1 - damping) * new
        field = h + np.bincount(sets.ravel(), messages.ravel(), len(h))
    return np.tanh(field)


def weighted_factors(h, edges, w, table):
    return [*(((i,), row) for i, row in enumerate(h)), *((e, x * table) for e, x in zip(edges, w))]


def crf_matrix(features, w, normalize=True):
    total = 0
    for points, weight in zip(features, w):
        kernel = np.exp(-cdist(points, points, "sqeuclidean") / 2)
        degree = kernel.sum(axis=1) if normalize else np.ones(len(kernel))
        total += weight * (kernel - np.eye(len(kernel))) / np.sqrt(np.outer(degree, degree))
    return total


def crf_factors(h, features, w, table, normalize=True):
    pairs = np.triu_indices(len(h), 1)
    return weighted_factors(
        h, np.transpose(pairs), crf_matrix(features, w, normalize)[pairs], table
    )
