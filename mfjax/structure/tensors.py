"""Tables in one buffer: which variables each holds, and where its entries lie."""

import math
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy.sparse import csr_array

from mfjax.structure.wiring import Wiring


class TensorNetwork(NamedTuple):
    """Table t has its entry for the states x at `starts[t]` + Σ x_v stride, over its axes.

    The tables lie in one buffer, after a 0. First come the fields, one for each variable. The last
    two are that 0, so that even the plainest tree has a join.
    """

    counts: Int[np.ndarray, " n"]
    starts: Int[np.ndarray, " tables"]
    owner: Int[np.ndarray, " entries"]  # the table of each entry
    table: Int[np.ndarray, " axes"]
    variable: Int[np.ndarray, " axes"]
    stride: Int[np.ndarray, " axes"]

    @classmethod
    def of(cls, wiring: Wiring) -> Self:
        layout, tables = wiring.layout, wiring.size
        (first, stride), entries = layout.strides, 1 + len(layout.owner)
        starts, owners = [1 + first], [np.array([-1]), layout.owner]
        axes = [(np.arange(tables), np.arange(tables), stride)]
        for shape, scopes, *_ in wiring.links:
            rows = np.arange(len(scopes))
            for axis, variables in enumerate(scopes.T):
                stride = np.full(len(rows), math.prod(shape[axis + 1 :]) * len(rows))
                axes.append((tables + rows, variables, stride))
            starts.append(entries + rows)
            owners.append(np.tile(tables + rows, math.prod(shape)))
            entries, tables = entries + len(owners[-1]), tables + len(rows)
        columns = [*starts, np.zeros(2, int)], owners, *zip(*axes)
        network = cls(layout.cardinalities, *(np.concatenate(c, dtype=np.int32) for c in columns))
        return network._keeping(network.counts[network.variable] > 1)

    def without(self, fixed: Collection[int]) -> Self:
        """Return the network in which these variables are in state 0, and so join nothing."""
        return self._keeping(~np.isin(self.variable, list(fixed)))

    @property
    def bits(self) -> Float[np.ndarray, " n"]:
        return np.log2(self.counts)

    def adjacency(self) -> "csr_array":
        """Mark the pairs of variables that share a table, and each variable with itself."""
        shape, marks = (len(self.starts), len(self.counts)), np.ones(len(self.table), bool)
        incidence = csr_array((marks, (self.table, self.variable)), shape)
        return csr_array(incidence.T @ incidence)

    def _keeping(self, axes: Bool[np.ndarray, " axes"]) -> Self:
        return self._replace(
            table=self.table[axes], variable=self.variable[axes], stride=self.stride[axes]
        )
