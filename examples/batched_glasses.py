"""Solve a thousand spin glasses at once, and differentiate through the solution."""

import jax
import numpy as np

import mfjax as mf

rng = np.random.default_rng(0)
w = np.triu(rng.normal(0, 0.1, (1000, 12, 12)), 1)
model = mf.Ising(h=rng.normal(0, 0.3, (1000, 12)), w=w + w.mT)

exact = mf.infer(model, mf.Exact())
for method in mf.Naive(), mf.TAP(), mf.Plefka(3), mf.Bethe():
    error = abs(mf.infer(model, method).marginals - exact.marginals).mean()
    print(f"{method.name:8} mean error {error:.1e}")

gradient = jax.grad(lambda model: mf.infer(model, mf.TAP()).mean[:, 0].sum())(model)
print("response of spin 0 to each field:", gradient.h[0])
