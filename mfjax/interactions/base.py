"""What an interaction must say, and the fallback for all that it may leave unsaid."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mfjax.arrays import Flag, Scalar, Vector, scatter_sum, take
from mfjax.errors import UnsupportedError
from mfjax.interactions import probing, sweeps
from mfjax.interactions.marginals import FactorTables, Joints
from mfjax.interactions.messages import MessageRule
from mfjax.pytree import Module
from mfjax.solve.blocks import ExactAnswer
from mfjax.solve.choice import Choice, Chooser
from mfjax.structure.hypergraph import Hypergraph
from mfjax.structure.tables import flattened, strength
from mfjax.structure.wiring import varying
from mfjax.variables.base import Marginals, States, Variables
from mfjax.variables.spins import Spins

if TYPE_CHECKING:
    from mfjax.interactions.pairs import Pairs
    from mfjax.interactions.system import System

Scopes = Sequence[Int[np.ndarray, "f k"]]
Linear = Callable[[Float[Array, " n"]], Float[Array, " n"]]
EdgeProbs = Float[Array, "..."] | None  # one number, or one for each factor; None for Bethe


class ExactEngine(NamedTuple):
    log2_work: float
    entries: int
    solve: Callable[["System"], ExactAnswer]
    choose: Callable[["System", Chooser], Choice]  # states, numbered from 0
    hopeful: "ExactEngine | None" = None  # as for `Method.hopeful`


class Reduction(NamedTuple):
    variables: Variables
    h: Vector
    energy: Callable[[Vector], Scalar]  # with the other variables at their best for these means
    restricted: Callable[[Vector], Vector]  # from a field of all the variables
    extended: Callable[[Vector], Vector]  # and back to one


class Relaxed(NamedTuple):
    values: Float[Array, " n"]  # a good state
    bound: Scalar  # on the log-weight of any


class Scores(NamedTuple):
    energies: Float[Array, " chains"]
    zeros_met: Float[Array, " chains"] | int


class Interaction(Module):
    """The base of all couplings: terms of the log-weight that join variables, in one member.

    A subclass has `variables`, `scopes` and `energy`. Each of the rest is derived from those, and
    can be overridden by a faster kernel.

    Examples:
        >>> import jax
        >>> import mfjax as mf
        >>> class Bond(mf.Interaction):
        ...     variables: mf.Spins
        ...     w: jax.Array
        ...     scopes = [[[0, 1]]]
        ...     def energy(self, mean):
        ...         return self.w * mean[0] * mean[1]
        >>> Bond(mf.Spins(2), 0.5).energy([1, -1])
        -0.5
    """

    IS_COMPLETE: ClassVar[bool] = False  # all pairs are joined
    HAS_MEAN_FIELD: ClassVar[bool] = True  # and moves of one variable at a time lead somewhere
    MAX_SPARSE_ORDER: ClassVar[int] = 2  # of Plefka's series, past which it needs a dense matrix

    if TYPE_CHECKING:

        @property
        def variables(self) -> Variables: ...

        @property
        def scopes(self) -> Scopes:
            """The variables of each factor, in groups with equal numbers of states."""

    @abstractmethod
    def energy(self, mean: Vector) -> Scalar:
        """Return the mean log-weight under independent variables, which is Plefka's T₁."""

    @property
    def dtype(self) -> np.dtype:
        kinds = (leaf.dtype for leaf in jax.tree.leaves(self) if hasattr(leaf, "dtype"))
        floats = (kind for kind in kinds if jnp.issubdtype(kind, jnp.floating))
        return jax.dtypes.canonicalize_dtype(next(floats, np.float32))

    # Structure.

    @property
    def graph(self) -> Hypergraph:
        counts, groups = self.variables.state_counts, map(np.asarray, self.scopes)
        return Hypergraph.of(len(counts), *(varying(s.astype(np.int32), counts) for s in groups))

    @property
    def arity(self) -> int:
        return self.graph.arity

    @property
    def is_forest(self) -> bool:
        return self.graph.is_forest

    @property
    def is_dense(self) -> bool:
        return self.IS_COMPLETE

    @property
    def colours(self) -> Int[np.ndarray, " n"]:
        return self.graph.colours

    @property
    def message_count(self) -> int:
        """How many numbers belief propagation passes."""
        return sum(sum(shape) * count for count, shape in self._groups if len(shape) > 1)

    @property
    def table_entries(self) -> int:
        return sum(math.prod(shape) * count for count, shape in self._groups)

    @property
    def lowered_entries(self) -> int:
        """Estimate the numbers that lowering adds, if they far outnumber the model's own."""
        return 0

    def series_entries(self, order: int) -> int:
        """Estimate the numbers that a term of Plefka's series needs."""
        return 8 * self.table_entries

    @property
    def message_entries(self) -> int:
        """Estimate the numbers that `message_rule` needs, besides the messages."""
        return self.series_entries(2)

    @property
    def _groups(self) -> list[tuple[int, list[int]]]:
        counts = self.variables.state_counts
        return [(len(s), counts[s[0]].tolist()) for s in self.graph.indices if len(s)]

    # Tables, which every other fallback can use.

    @property
    def is_listed(self) -> bool:
        """Whether couplings can be read one by one. If not, there is only `energy`."""
        return True

    def require_listed(self) -> None:
        if not self.is_listed:
            raise UnsupportedError("each coupling on its own, and this large a model has only sums")

    def log_tables(self) -> list[Float[Array, "f ..."]]:
        """Return, for each group of `scopes`, tables that add up to the log-weight."""
        return probing.log_tables(self.variables, self.scopes, self.energy, self.dtype)

    def tabulated(self) -> "System":
        from mfjax.interactions.tables import tabulate

        return tabulate(self.variables, self.scopes, self.log_tables(), self.dtype)

    def arranged(self, marginals: Marginals, joints: Joints) -> PyTree[Array]:
        """Lay out the marginals of the variables and of each group as `factor_marginals`."""
        return FactorTables([marginals, *joints])

    @property
    def may_forbid(self) -> bool:
        """Whether the tables may hold -inf, which `energy` then takes as 0."""
        return False

    def has_zeros(self) -> Flag | bool:
        return False

    def zeros_met(self, mean: Vector) -> Scalar:
        """Return the expected number of factors that are zero."""
        return jnp.zeros_like(mean, shape=())

    # Mean field.

    def summed_out(self, system: "System") -> "Reduction | None":
        """Return a smaller problem that has the same solutions under naive mean field."""
        return None

    def residual_variance(self, mean: Vector) -> Scalar:
        """Return the variance that is left after the best additive fit, which is 2 T₂."""
        tables, marginals = self.tabulated().couplings, self.variables.marginals_of(mean)
        return tables.residual_variance(tables.variables.mean_of(marginals))

    def require_pairs(self, note: str = "") -> None:
        if not isinstance(self.variables, Spins) or self.arity > 2:
            raise UnsupportedError("pairwise couplings among spins" + note)

    def operator(self) -> "Pairs":
        """Return pairwise couplings among spins as a matrix."""
        from mfjax.interactions.dense import Dense

        self.require_pairs()
        return Dense(jax.hessian(self.energy)(jnp.zeros(self.variables.size, self.dtype)))

    @property
    def entries(self) -> Array:
        return self.operator().entries

    def quadratic(self, entries: Array, vector: Vector) -> Scalar:
        """Return vᵀ A v, for the matrix A with the pattern of `operator` and the given entries."""
        return self.operator().quadratic(entries, vector)

    @property
    def has_log_det(self) -> bool:
        return False

    def log_det(self, variance: Vector, shift: Vector) -> Scalar:
        """Return ln det(I + diag(shift) - diag(variance) w), without w; NaN unless definite."""
        raise NotImplementedError

    # Belief propagation.

    def message_rule(self, system: "System", edge_probs: EdgeProbs) -> MessageRule | None:
        """Return None to have messages passed through the tables."""
        return None

    def edge_probs(self, given: Array | None) -> Array:
        """Return how often each factor lies in a spanning forest: as `given`, or in a few."""
        count = sum(map(len, self.scopes))
        if given is not None and given.shape not in ((), (count,)):
            raise ValueError(
                f"edge_probs has shape {given.shape}. Give one number, or one for each of the "
                f"model's {count:,} factors."
            )
        return jnp.asarray(self.graph.edge_probs) if given is None else given

    # Sampling.

    def sweep(self, system: "System", states: States, step: sweeps.Step) -> States:
        """Draw each variable given the others, `step.sweeps` times."""
        return sweeps.by_colour(system, states, step)

    @property
    def sweep_work(self) -> float:
        """Estimate what a sweep of one chain takes, in the unit of `ExactEngine`."""
        each = len(self.variables.owner) + self.message_count + self.series_entries(1) / 16
        return (2 + int(self.colours.max())) * each

    def scores(self, states: States) -> Scores:
        zeros = jax.vmap(self.zeros_met)(states) if self.may_forbid else 0
        return Scores(jax.vmap(self.energy)(states), zeros)

    # Exact inference.

    def exact_engine(self, maximise: bool) -> ExactEngine | None:
        """Return None to leave the sum, or the maximum, to enumeration or contraction."""
        return None

    @property
    def least_width(self) -> int:
        """Return a lower bound on the treewidth, which can save the search for a plan."""
        return 0

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        """Return the energy of each state of spins that joins a row of `left` to one of `right`."""

        def with_each(first: Array) -> Array:
            return jax.vmap(lambda second: self.energy(jnp.append(first, second)))(right)

        return jax.lax.map(with_each, left)

    # The mode.

    @property
    def has_relaxation(self) -> bool:
        return False

    def relaxed(self, system: "System") -> Relaxed:
        """Solve the linear relaxation, more quickly than messages in parallel would."""
        raise NotImplementedError

    # Clamping.

    def strengths(self) -> list[Float[Array, " f"]]:
        """Return, for each group of `scopes`, what is tanh |w| for a pair of spins."""
        return [strength(flattened(table), table.shape[1:]) for table in self.log_tables()]

    def influence(self) -> Linear:
        """Return the product with the matrix of the strengths between variables."""
        groups = [(np.asarray(s).T, values) for s, values in zip(self.scopes, self.strengths())]

        def through_factors(vector: Float[Array, " n"]) -> Float[Array, " n"]:
            total = jnp.zeros_like(vector)
            for scopes, strengths in groups:
                ends = take(vector, scopes)
                total += scatter_sum(strengths * (ends.sum(axis=0) - ends), scopes, len(vector))
            return total

        return through_factors
