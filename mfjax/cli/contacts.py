"""`mfjax contacts`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mfjax.cli.outputs import as_csv, check_outputs, picture, write_together
from mfjax.cli.session import DONE, NOT_CONVERGED, complain
from mfjax.dca.family import DISAGREES, Family, check_score, fit_family
from mfjax.dca.mutations import Mutants, mutation_effects
from mfjax.io import npz
from mfjax.io.alignment import GAP, Alignment, load_alignment
from mfjax.io.files import naming


class Outputs(NamedTuple):
    scores: Path | None
    model: Path | None
    mutations: Path | None
    samples: Path | None
    plot: Path | None


class Questions(NamedTuple):
    score: str
    with_gaps: bool
    mutants: list[str]
    sample_count: int


def run(
    path: Path, alphabet: str | None, outputs: Outputs, asked: Questions, options: dict[str, Any]
) -> int:
    if options["stage"] is None and options["pseudocount"] is None:
        options["stage"] = _usual_stage(outputs, asked, options["penalty"])
    check_score(asked.score)
    check_outputs([path], list(outputs[:4]), outputs.plot)
    if outputs.model and outputs.model.suffix.lower() != ".npz":
        raise ValueError(f"{outputs.model}: only .npz keeps the model's labels. Name it so.")
    alignment = load_alignment(path, alphabet)
    query = alignment.states[0]
    reader = Mutants(alignment.query_residues, [alignment.alphabet] * len(query), query)
    list(map(reader.changes, asked.mutants))  # a misspelt one should not cost a fit
    with naming(path):
        family = fit_family(alignment, **options)
    scores = np.asarray(family.contacts(asked.score, asked.with_gaps))

    def effects() -> str:
        return _named_effects(family, asked.mutants) or _all_effects(family, alignment)

    def samples() -> str:
        drawn = enumerate(family.sample(asked.sample_count, options["seed"]), 1)
        return "".join(f">sample_{number}\n{letters}\n" for number, letters in drawn)

    write_together(
        (outputs.scores, lambda file: file.write(_scores_table(scores, alignment).encode())),
        (outputs.model, partial(npz.write, family.model)),
        (outputs.mutations, lambda file: file.write(effects().encode())),
        (outputs.samples, lambda file: file.write(samples().encode())),
        picture(outputs.plot, 1, lambda plot, axes: plot.contact_map(axes, scores)),
    )
    # A table without a file goes to standard output, which then holds nothing else.
    table = effects() if asked.mutants and not outputs.mutations else ""
    table = table or ("" if outputs.scores else _scores_table(scores, alignment))
    print(_summary(alignment, family), file=sys.stderr if table else sys.stdout)
    sys.stdout.write(table)
    if family.converged:
        return DONE
    complain(f"{DISAGREES} Check the outputs, or raise --penalty.")
    return NOT_CONVERGED


def _usual_stage(outputs: Outputs, asked: Questions, penalty: float | None) -> str:
    if outputs.samples:
        return "moments"
    needs_more = outputs.model or outputs.mutations or asked.mutants or penalty is not None
    return "pseudolikelihood" if needs_more else "mean-field"


def _summary(alignment: Alignment, family: Family) -> str:
    rows, columns = alignment.states.shape
    return (
        f"{alignment.kind}: {rows:,} sequences × {columns:,} columns, which count as "
        f"{family.effective_size:,.1f} at {family.identity:.0%} identity; "
        f"{alignment.unknown:,} unknown letters kept as gaps; fitted by {family.stage}"
    )


def _scores_table(scores: np.ndarray, alignment: Alignment) -> str:
    i, j = np.triu_indices(len(scores), 1)
    order = np.argsort(-scores[i, j], kind="stable")
    numbers = [number or "" for number in alignment.residues.tolist()]
    rows = zip(i[order].tolist(), j[order].tolist(), scores[i, j][order].tolist())
    lines = (f"{a + 1},{b + 1},{score:.7g},{numbers[a]},{numbers[b]}\n" for a, b, score in rows)
    return "i,j,score,residue_i,residue_j\n" + "".join(lines)


def _named_effects(family: Family, mutants: list[str]) -> str:
    if not mutants:
        return ""
    effects = np.asarray(family.mutation_effects(mutants)).tolist()
    return as_csv(["mutant", "effect"], zip(mutants, effects))


def _all_effects(family: Family, alignment: Alignment) -> str:
    query, letters = alignment.states[0].tolist(), alignment.alphabet
    effects = np.asarray(mutation_effects(family.model, query))
    lines = (
        f"{i + 1},{alignment.residues[i]},{letters[query[i]]},{letters[new]},{effect:.6g}\n"
        for (i, new), effect in np.ndenumerate(effects)
        if GAP not in (new, query[i]) and new != query[i]
    )
    return "i,residue,from,to,effect\n" + "".join(lines)
