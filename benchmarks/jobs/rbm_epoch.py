"""An epoch with 256 hidden units on MNIST, against scikit-learn's `BernoulliRBM`."""

from sklearn.neural_network import BernoulliRBM

from benchmarks.datasets import splits
from benchmarks.measure import ms, warm
from mfjax.sklearn import RestrictedBoltzmannMachine

EPOCHS = 5


def rows(settings):
    for batch in (10, 100) if settings.data else ():
        train, _ = splits(settings.data, "mnist")
        ours, theirs = (
            epoch(kind, batch, train) for kind in (RestrictedBoltzmannMachine, BernoulliRBM)
        )
        yield {
            "Batch size": batch,
            "mfjax, ms": ms(ours),
            "scikit-learn, ms": ms(theirs),
            "Speed-up": f"{theirs / ours:.1f}×",
        }


def epoch(kind, batch, train):
    return (
        warm(lambda: kind(256, n_iter=EPOCHS, batch_size=batch).fit(train).components_)[0] / EPOCHS
    )
