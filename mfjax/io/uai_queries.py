"""The UAI competition's evidence files, and its PR, MAR and MAP answers."""

import math
from pathlib import Path

import numpy as np
from jaxtyping import Float

from mfjax.io.files import read_text
from mfjax.io.potentials import line
from mfjax.io.words import Words
from mfjax.methods.base import Result
from mfjax.models.base import Model
from mfjax.solve.memory import require_memory

Sample = list[tuple[int, int]]


def read_evidence(path: Path, model: Model) -> Float[np.ndarray, "samples n"]:
    states = blank_evidence(len(samples := _samples(read_text(path))), model)
    for row, sample in zip(states, samples):
        for variable, state in sample:
            _observe(row, variable, state, model.state_counts)
    return model.variables.coded(states)


def blank_evidence(count: int, model: Model) -> Float[np.ndarray, "count n"]:
    require_memory(16 * count * model.size, f"Evidence of {count:,} samples", "Split the file.")
    return np.full((count, model.size), np.nan)


def format_pr(result: Result) -> str:
    """Write log10 Z, one line for each sample."""
    return _answer("PR", [line(value / math.log(10)) for value in np.ravel(result.log_z).tolist()])


def format_mar(result: Result, model: Model) -> str:
    counts = model.state_counts.tolist()
    members = np.reshape(result.marginals, (-1, *result.marginals.shape[-2:])).tolist()
    lines = [
        line(model.size, *(number for k, row in zip(counts, member) for number in (k, *row[:k])))
        for member in members
    ]
    return _answer("MAR", lines)


def format_map(states: Float[np.ndarray, "*batch n"], model: Model) -> str:
    numbers = np.reshape(model.variables.numbered(states), (-1, model.size)).astype(int)  # type: ignore[arg-type]
    return _answer("MAP", [line(model.size, *row) for row in numbers.tolist()])


def _answer(task: str, lines: list[str]) -> str:
    return line(task) + (line(len(lines)) if len(lines) > 1 else "") + "".join(lines)


def _samples(text: str) -> list[Sample]:
    """The first number counts either observations or samples; the length and the lines tell."""
    words = Words(text)
    count = words.integer("the first count") if words.left else 0
    if count == 0:
        return [[]]
    rows = [row.split() for row in text.splitlines() if row.strip()]
    one_sample_a_line = len(rows) == count + 1 and all(
        row[0].isdecimal() and len(row) == 1 + 2 * int(row[0]) for row in rows[1:]
    )
    if words.left == 2 * count and not one_sample_a_line:
        return [_pairs(words, count, "the evidence")]
    samples = []
    try:
        for sample in range(count):
            what = f"sample {sample}"
            samples.append(_pairs(words, words.integer(what), what))
        words.finish("the last sample")
    except ValueError as error:
        raise ValueError(
            f"it starts with {count}, but does not hold that many pairs of a variable and its "
            f"state. Read as that many samples instead, {error}"
        ) from None
    return samples


def _pairs(words: Words, count: int, what: str) -> Sample:
    numbers = words.integers(2 * count, what)
    return list(zip(numbers[::2], numbers[1::2]))


def _observe(row: np.ndarray, variable: int, state: int, counts: np.ndarray) -> None:
    if variable >= len(row):
        raise ValueError(
            f"variable {variable} is out of range: the model's are 0 to {len(row) - 1}. "
            "Check that the evidence belongs to this model."
        )
    if state >= counts[variable]:
        raise ValueError(
            f"state {state} is out of range for variable {variable}. "
            f"Number its states from 0 to {counts[variable] - 1}."
        )
    if not np.isnan(row[variable]) and row[variable] != state:
        raise ValueError(
            f"it contradicts itself: variable {variable} is both {row[variable]:g} and {state}. "
            "Remove one of them."
        )
    row[variable] = state
