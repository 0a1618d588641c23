"""The standard recipe of mean field DCA, in vectorised NumPy and SciPy, in float32."""

import numpy as np
from scipy.linalg import inv


def scores(rows, q, identity=0.8, pseudocount=0.5):
    n = rows.shape[1]
    x = np.eye(q, dtype=np.float32)[rows].reshape(len(rows), -1)
    blocks = np.array_split(x, -(-len(x) // 2000))
    weights = 1 / np.concatenate([(b @ x.T >= identity * n - 1e-3).sum(axis=1) for b in blocks])
    x = x.reshape(-1, n, q)[..., 1:].reshape(len(rows), -1)
    root = np.sqrt(weights / weights.sum()).astype(np.float32)[:, None]
    scaled = x * root
    single = (1 - pseudocount) * (root.T @ scaled)[0] + pseudocount / q
    pair = ((1 - pseudocount) * (scaled.T @ scaled) + pseudocount / q**2).reshape((n, q - 1) * 2)
    pair[range(n), :, range(n)] = single.reshape(n, -1, 1) * np.eye(q - 1, dtype=np.float32)
    covariance = pair.reshape(len(single), -1) - np.outer(single, single)

    w = np.zeros((n, q, n, q), np.float32)
    w[:, 1:, :, 1:] = inv(covariance, overwrite_a=True, check_finite=False).reshape(pair.shape)
    w -= w.mean(axis=1, keepdims=True)
    w -= w.mean(axis=3, keepdims=True)
    norms = np.sqrt(np.einsum("iajb,iajb->ij", w, w)) * (1 - np.eye(n))
    means = norms.sum(axis=0) / (n - 1)
    return (norms - np.outer(means, means) / means.mean()) * (1 - np.eye(n))
