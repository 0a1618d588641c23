"""Time pydensecrf in its own environment, from one .npz of arrays to another."""

import sys
import time

import numpy as np
from pydensecrf.densecrf import DenseCRF2D

job = np.load(sys.argv[1])
h, image = job["h"], np.ascontiguousarray(job["image"])
costs, times = np.ascontiguousarray(-h.reshape(-1, h.shape[-1]).T), []
for _ in range(7):
    start = time.perf_counter()
    crf = DenseCRF2D(h.shape[1], h.shape[0], h.shape[2])
    crf.setUnaryEnergy(costs)
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, image, 10)
    built = time.perf_counter()
    marginals = crf.inference(5)
    times.append(time.perf_counter() - np.array([start, built]))
np.savez(sys.argv[2], labels=np.argmax(marginals, axis=0), times=np.median(times, axis=0))
