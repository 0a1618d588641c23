"""What a family's model says of mutants: the change of ln p."""

import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import standard_promotion
from mfjax.models.potts import Potts
from mfjax.models.problem import as_evidence

_SUBSTITUTION = re.compile(r"([A-Z])(\d{1,9})([A-Z-])")


@standard_promotion()
def mutation_effects(
    model: Potts, sequence: ArrayLike | None = None, mutants: str | Sequence[str] | None = None
) -> Float[Array, "..."]:
    """Score mutants of a sequence by ln p(mutant) - ln p(sequence).

    Args:
        model: Such as that of `fit_family`.
        sequence: States (L,), or a string of the model's `labels`. By default the family's query.
        mutants: Score only these, such as "A42G", or "A42G:T50S" for both at once. The numbers are
            the query's own, or count the columns from 1 if the model has no names.

    Returns:
        The effect of each state at each position, (L, Q); or one for each of `mutants`.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> model = mf.Potts([[1, 0], [0, 0]], np.zeros((2, 2, 2, 2)), labels=["AG", "AG"])
        >>> mf.mutation_effects(model, "AA", ["A1G", "A2G"]).tolist()
        [-1.0, 0.0]
    """
    if not isinstance(model, Potts) or model.batch_shape:
        raise ValueError(f"Mutations are scored by one Potts model, not by {model!r}.")
    sequence = _query(model) if sequence is None else sequence
    if isinstance(sequence, str):
        sequence = _spelled(model, sequence.upper())
    row = as_evidence(model, sequence, "sequence")
    if row.ndim != 1 or np.isnan(row).any():
        raise ValueError("Give one sequence, with a state at every position.")
    singles = _effects(model, row)
    if mutants is None:
        return singles
    old, w, singles = np.asarray(row, int), np.asarray(model.w), np.asarray(singles)
    reader = Mutants(model.names, model.labels, old)

    def effect(mutant: str) -> float:
        (i, b), a = (changes := reader.changes(mutant)), old[changes[0]]
        both = [w[i[:, None], i, x[:, None], y] for x, y in [(b, b), (a, a), (a, b), (b, a)]]
        return singles[i, b].sum() + np.triu(both[0] + both[1] - both[2] - both[3], 1).sum()

    return jnp.asarray(
        effect(mutants) if isinstance(mutants, str) else list(map(effect, mutants)), model.dtype
    )


class Mutants:
    """Reads the names of mutants of one sequence."""

    def __init__(
        self,
        names: Sequence[str] | None,
        labels: Sequence[Sequence[str]] | None,
        states: np.ndarray,
    ) -> None:
        if labels is None:
            raise ValueError(
                "Mutants by name need a model with labels, such as that of an alignment's file."
            )
        numbers = (
            re.sub(r"^[A-Z]", "", name) for name in names or map(str, range(1, len(states) + 1))
        )
        self.columns = {number: column for column, number in enumerate(numbers)}
        self.labels, self.states = labels, states

    def changes(self, mutant: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and their new states."""
        parts = re.split(r"[\s,:;/+]+", str(mutant).strip().upper())
        found = dict(self._change(mutant, part) for part in parts)
        if len(found) < len(parts):
            raise ValueError(f"{mutant!r} changes one position twice. Leave one out.")
        return np.array(list(found)), np.array(list(found.values()))

    def _change(self, mutant: str, part: str) -> tuple[int, int]:
        if not (match := _SUBSTITUTION.fullmatch(part)):
            raise ValueError(f"{mutant!r} is no mutant. Write A42G, or A42G:T50S for two changes.")
        old, number, new = match.groups()
        if (column := self.columns.get(str(int(number)))) is None:
            raise ValueError(
                f"{mutant!r} is at residue {number}, which is in no match column. "
                "Use the query's own numbers, and leave out its insertions."
            )
        letters = self.labels[column]
        if old != (own := letters[self.states[column]]):
            raise ValueError(
                f"{mutant!r} has {old} at {number}, but the sequence has {own}. "
                "Check the numbering."
            )
        if new not in letters:
            raise ValueError(f"{mutant!r} has the letter {new}. Use one of {''.join(letters)}.")
        return column, list(letters).index(new)


@jax.jit
def _effects(model: Potts, row: Float[Array, " n"]) -> Float[Array, "n q"]:
    states, places = row.astype(np.int32), np.arange(model.size)
    tables = (model.w[places, :, states] + model.w[:, places, :, states]) / 2
    fields = model.h + jnp.where(np.eye(model.size, dtype=bool)[..., None], 0, tables).sum(axis=0)
    return fields - fields[places, states][:, None]


def _query(model: Potts) -> str:
    if not model.names or not all(re.fullmatch(r"[A-Z]\d+|-", name) for name in model.names):
        raise ValueError("This model's names do not spell a query. Pass the sequence.")
    return "".join(name[0] for name in model.names).replace("X", "-")


def _spelled(model: Potts, sequence: str) -> list[int]:
    if model.labels is None or len(sequence) != model.size:
        raise ValueError(
            f"A string needs a model with labels, and a letter for each of its {model.size} "
            f"columns; this one has {len(sequence)}. Leave out insertions, or pass states. "
            "For a name like A42G, use `mutants=`."
        )
    for place, (letter, labels) in enumerate(zip(sequence, model.labels), 1):
        if letter not in labels:
            raise ValueError(f"Letter {place} is {letter!r}. Use one of {''.join(labels)}.")
    return [labels.index(letter) for letter, labels in zip(sequence, model.labels)]
