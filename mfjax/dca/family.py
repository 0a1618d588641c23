"""The Potts model of a family of sequences, and what it says of contacts and mutations."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from mfjax.arrays import first_true, standard_promotion
from mfjax.dca.estimates import by_likelihood, by_mean_field
from mfjax.dca.mutations import mutation_effects
from mfjax.dca.scores import Scores, corrected_norms, direct_information
from mfjax.dca.weights import adaptive_identity, share_of_each
from mfjax.errors import TooLargeError
from mfjax.failures import warn
from mfjax.io.alignment import GAP, Alignment, load_alignment
from mfjax.learning.data import Table
from mfjax.learning.frequencies import require_room
from mfjax.learning.repeats import Counted, distinct_rows
from mfjax.models.base import Model
from mfjax.models.potts import Potts
from mfjax.progress import progress_bar
from mfjax.sampling import sample

Sequences = str | PathLike | Alignment | ArrayLike

SCORES = ("frobenius", "di")
MATRICES = {"mean-field": 6, "pseudolikelihood": 17, "moments": 24}  # like `w`, that each holds
IDENTITY = 0.8  # as in plmc
PSEUDOCOUNT = 0.8  # Baldassi et al. (2014), for the Frobenius norm
SWEEPS = 500
DISAGREES = "The model's samples do not agree with the family."
MAX_ROWS, MAX_STATES = 2_000_000, 127


@dataclass(frozen=True, repr=False)
class Family:
    """What `fit_family` found.

    Attributes:
        model: The `Potts` model, in the zero-sum gauge.
        frequencies: Of each state in each column, (L, Q): weighted, and with the pseudocount or
            half a sequence more.
        weights: Of each sequence, (rows,).
        identity: From which two sequences counted as alike.
        gap: The state of the gap, if there is one.
        stage: What the model was fitted by.
        converged: After "moments", whether the model's samples agree with the family.

    Examples:
        >>> import mfjax as mf
        >>> sequences = [[0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 1, 0]]
        >>> family = mf.fit_family(sequences, stage="mean-field")
        >>> family.effective_size, family.contacts().shape
        (4.0, (3, 3))
    """

    model: Potts
    frequencies: Float[Array, "n q"]
    weights: Float[np.ndarray, " rows"]
    identity: float
    gap: int | None
    stage: str = "mean-field"
    converged: bool = True

    @property
    def effective_size(self) -> float:
        """The sum of the sequences' weights."""
        return float(self.weights.sum())

    @standard_promotion()
    def contacts(self, score: str = "frobenius", with_gaps: bool = False) -> Scores:
        """Score each pair of columns, as `mfjax.contacts` does."""
        check_score(score)
        if score.lower() == "di":
            return direct_information(self.model.w, self.frequencies)
        return corrected_norms(self.model.w, None if with_gaps else self.gap)

    def mutation_effects(self, mutants: str | Sequence[str] | None = None) -> Float[Array, "..."]:
        """Score mutants of the query, as `mfjax.mutation_effects` does."""
        return mutation_effects(self.model, None, mutants)

    def sample(self, count: int, seed: int = 0, sweeps: int = SWEEPS) -> list[str]:
        """Draw sequences as text, each after `sweeps` Gibbs sweeps from a random start."""
        if (labels := self.model.labels) is None:
            raise ValueError(
                "An array has no letters. Draw states with mf.sample(key, family.model, count)."
            )
        starts = np.full((count, self.model.size), np.nan) if count > 0 else None
        drawn = sample(jax.random.key(seed), self.model, count, init=starts, sweeps=sweeps)
        return list(map("".join, np.array(labels[0])[np.asarray(drawn, int)]))

    def __repr__(self) -> str:
        return (
            f"Family({self.model!r} by {self.stage}, {len(self.weights):,} sequences that count as "
            f"{self.effective_size:,.1f} at {self.identity:.0%} identity)"
        )


def contacts(
    alignment: Sequences,
    *,
    score: str = "frobenius",
    with_gaps: bool = False,
    stage: str = "mean-field",
    identity: float | None = None,
    pseudocount: float | None = None,
    gap: int | None = None,
    progress: bool = True,
) -> Scores:
    """Predict contacts by direct coupling analysis: score how strongly each two columns couple.

    Args:
        alignment: A path, an `Alignment`, or whole numbers (rows, L) from 0.
        score: "frobenius", the norm of the couplings with the average product correction, or "di",
            direct information.
        with_gaps: Whether the norm includes the gap's couplings.
        stage: As for `fit_family`.
        identity: As for `fit_family`.
        pseudocount: As for `fit_family`.
        gap: Which state of an array is the gap. By default none is.
        progress: Whether to show a bar, on a terminal.

    Returns:
        The symmetric scores, (L, L).

    Examples:
        >>> import mfjax as mf
        >>> sequences = [[0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 1, 0]]
        >>> mf.contacts(sequences)[0].argmax().item()
        1
    """
    check_score(score)
    options: Any = {"stage": stage, "identity": identity, "pseudocount": pseudocount, "gap": gap}
    return fit_family(alignment, progress=progress, **options).contacts(score, with_gaps)


@standard_promotion()
def fit_family(
    alignment: Sequences,
    *,
    stage: str | None = None,
    identity: float | None = None,
    pseudocount: float | None = None,
    penalty: float | None = None,
    gap: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Family:
    """Fit a Potts model to a family of sequences.

    Args:
        alignment: A path, an `Alignment`, or whole numbers (rows, L) from 0.
        stage: "mean-field" is quick, and good for contacts. "pseudolikelihood" is good for
            mutations, and the default unless there is a `pseudocount`. "moments" is for sampling.
        identity: Sequences with at least this share of equal columns share their weight. By
            default 0.8; for mean field it follows the family's diversity.
        pseudocount: For mean field, the share of even frequencies that is mixed in: 0.8 by default.
        penalty: For the other stages, as in `fit`. By default the published one.
        gap: Which state of an array is the gap. By default none is.
        seed: For the chains of "moments".
        progress: Whether to show a bar, on a terminal.

    Returns:
        A `Family`, which scores contacts and mutants, and draws sequences.

    Examples:
        >>> import mfjax as mf
        >>> sequences = [[0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 1, 0]]
        >>> mf.fit_family(sequences, stage="mean-field").model
        Potts(3 variables of 2 states, float32)
    """
    stage = stage or ("pseudolikelihood" if pseudocount is None else "mean-field")
    _check_options(stage, identity, pseudocount, penalty)
    if isinstance(alignment, str | PathLike):
        alignment = load_alignment(alignment)
    text = {}
    if isinstance(alignment, Alignment):
        rows, states, gap = alignment.states, len(alignment.alphabet), GAP
        text = {"names": alignment.query_residues, "labels": [alignment.alphabet] * rows.shape[1]}
    else:
        rows = _as_states(alignment)
        states = max(2, int(rows.max()) + 1)
    dtype = jax.dtypes.canonicalize_dtype(float)
    _check(rows, states, gap)
    require_room(rows.shape[1], states, dtype, MATRICES[stage], stage != "mean-field")

    first, which = distinct_rows(rows)
    distinct, copies = rows[first], np.bincount(which)
    if identity is None:
        identity = adaptive_identity(distinct, gap) if stage == "mean-field" else IDENTITY
    with progress_bar("Weighing sequences", 1, progress) as advance:
        weights = share_of_each(distinct, copies, identity, advance)
    family = Counted(distinct, weights * copies)
    with progress_bar(f"Fitting by {stage}", None, progress):
        if stage == "mean-field":
            found = by_mean_field(family, states, dtype, pseudocount or PSEUDOCOUNT)
        else:
            found = by_likelihood(family, states, dtype, penalty, stage == "moments", seed)
        model, frequencies, converged = jax.block_until_ready(found)
    if not converged:
        warn(f"{DISAGREES} Raise the penalty.")
    return Family(
        model.labelled(**text), frequencies, weights[which], identity, gap, stage, converged
    )


def check_score(score: str) -> None:
    if score.lower() not in SCORES:
        raise ValueError(f"There is no score {score!r}. Use 'frobenius' or 'di'.")


def _check_options(
    stage: str, identity: float | None, pseudocount: float | None, penalty: float | None
) -> None:
    if identity is not None and not 0 <= identity <= 1:
        raise ValueError(f"identity must be a share from 0 to 1, such as 0.8, not {identity}.")
    if stage not in MATRICES:
        raise ValueError(f"There is no stage {stage!r}. Choose from {', '.join(MATRICES)}.")
    name, unused = ("penalty", penalty) if stage == "mean-field" else ("pseudocount", pseudocount)
    if unused is not None:
        raise ValueError(f"The stage {stage!r} takes no {name}. Leave it out, or name another.")
    if penalty is not None and not 0 < penalty < np.inf:
        raise ValueError(f"penalty must be above 0, not {penalty}. Omit it for the published one.")
    if pseudocount is not None and not 0 < pseudocount < 1:
        raise ValueError(f"pseudocount must be a share between 0 and 1, not {pseudocount}.")


def _as_states(alignment: Sequences) -> Int[np.ndarray, "rows n"]:
    if isinstance(alignment, Model | Table):
        raise ValueError(
            "Contacts come from an alignment. For a model, call mf.infer; for a table, mf.fit; "
            "and for a family that is already fitted, its .contacts()."
        )
    try:
        values = np.asarray(alignment)
    except ValueError:
        raise ValueError("The alignment is ragged. Give all its rows the same length.") from None
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"The alignment holds {values.dtype} of shape {values.shape}. Pass the path of a file, "
            "or whole numbers as (sequences, columns)."
        )
    with np.errstate(invalid="ignore"):
        states = values.astype(np.int8)
    if (wrong := (states != values) | (states < 0)).any():
        raise ValueError(
            f"alignment{list(first_true(wrong))} is {values[first_true(wrong)]}. Number the "
            f"states, the gap among them, from 0 to at most {MAX_STATES}."
        )
    return states


def _check(rows: np.ndarray, states: int, gap: int | None) -> None:
    if min(rows.shape) < 2:
        raise ValueError(
            "The alignment is {} × {}, which shows no covariation. ".format(*rows.shape)
            + "Give it two sequences and two columns, or more."
        )
    if gap is not None and not (isinstance(gap, numbers.Integral) and 0 <= gap < states):
        raise ValueError(f"gap is {gap}, but the alignment's states are 0 to {states - 1}.")
    if len(rows) > MAX_ROWS:
        raise TooLargeError(
            f"The alignment has {len(rows):,} sequences, and the limit is {MAX_ROWS:,}. "
            "Filter it for redundancy first."
        )
