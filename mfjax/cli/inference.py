"""`mfjax infer`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mfjax.cli.answers import as_arrays, as_object, as_text, why_it_failed
from mfjax.cli.outputs import check_outputs, picture, write_together
from mfjax.cli.session import DONE, NOT_CONVERGED, complain
from mfjax.failures import OUT_OF_RANGE
from mfjax.inference import infer
from mfjax.io import load
from mfjax.io.evidence import load_evidence
from mfjax.io.npz import text_arrays
from mfjax.io.uai_queries import format_mar, format_pr
from mfjax.methods.base import Method, Result
from mfjax.methods.compatibility import method_named
from mfjax.methods.default.choice import default_method
from mfjax.methods.default.method import Default
from mfjax.methods.exact.method import Exact
from mfjax.methods.mixtures.clamped import Clamped
from mfjax.methods.mixtures.phases import Phases
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.progress import progress_bar
from mfjax.reliability import errors_of
from mfjax.solve.batch import batch_count
from mfjax.solve.streaming import stream

PIECE_BYTES = 2**25  # of a batch's own parameters and answers, between reports of progress


class Request(NamedTuple):
    method: str | None
    clamp: int
    restarts: int
    tol: float | None
    max_steps: int | None
    estimate: bool
    budget: float | None


class Outputs(NamedTuple):
    as_json: bool
    arrays: Path | None
    pr: Path | None
    mar: Path | None
    plot: Path | None


def run(path: Path, evidence_path: Path | None, request: Request, outputs: Outputs) -> int:
    named = None if request.method is None else method_named(request.method)
    check_outputs([path, evidence_path], list(outputs[1:4]), outputs.plot)
    if outputs.arrays and outputs.arrays.suffix.lower() != ".npz":
        raise ValueError(f"{outputs.arrays}: the arrays go in an .npz. For text, use --json.")
    model, evidence = read_problem(path, evidence_path)
    result, error = _solve(model, evidence, named, request)
    if result.contradiction.all() and result.log_z.size:
        raise contradiction(path, evidence_path)
    # The arrays mark the members that failed. The other files could not.
    write_together(
        (
            outputs.arrays,
            lambda file: np.savez(file, **as_arrays(result, error), **text_arrays(model)),
        )
    )
    if result.converged.all():
        write_together(
            (outputs.pr, lambda file: file.write(format_pr(result).encode())),
            (outputs.mar, lambda file: file.write(format_mar(result, model).encode())),
            picture(outputs.plot, 1, lambda plot, axes: plot.marginals(axes, result)),
        )

    answer = result, error, model
    if outputs.as_json or not outputs.arrays:
        print(json.dumps(as_object(*answer)) if outputs.as_json else as_text(*answer))
    else:
        print(result)
    if result.converged.all():
        if not result.in_range.all():
            complain(f"{result.method.name} is outside its range: {OUT_OF_RANGE} Name no --method.")
        return DONE
    complain(
        why_it_failed(result, named is None and not request.clamp)
        + (" No answer file was written." if any(outputs[2:]) else "")
    )
    return NOT_CONVERGED


def _solve(
    model: Model, evidence: Any, method: Method | None, request: Request
) -> tuple[Result, Any]:
    if request.clamp != 0:
        default = default_method(model.outline, request.budget)
        method = Clamped(
            method or (default.core if isinstance(default, Exact) else Phases(default.core)),
            request.clamp,
        )
    options = {"tol": request.tol, "max_steps": request.max_steps, "restarts": request.restarts}

    def solve(problem: Problem) -> tuple[Result, Any]:
        (model, evidence), budget = problem[:2], None if method else request.budget
        result = infer(model, method, evidence, budget=budget, **options)  # type: ignore[arg-type]
        estimates = request.estimate and model.outline.couplings.is_listed
        error = errors_of([result], model, evidence, request.budget)[0] if estimates else None
        return result.replace(factor_marginals=None, messages=None), error

    problem = Problem(model, evidence)
    member_bytes = model.member_bytes + 8 * int(model.state_counts.sum())
    pieces = -(-batch_count(problem, problem.ranks) * member_bytes // PIECE_BYTES)
    if method is None and isinstance(default_method(model.outline, request.budget), Default):
        pieces = 1  # its stages report their own progress
    with progress_bar(
        method.name if method else "default", 1 if pieces > 1 else None, True
    ) as advance:
        return stream(solve, problem, problem.ranks, pieces, advance=advance)


def read_problem(path: Path, evidence_path: Path | None) -> tuple[Model, np.ndarray | None]:
    model = load(path)
    return model, None if evidence_path is None else load_evidence(evidence_path, model)


def contradiction(path: Path, evidence_path: Path | None) -> ValueError:
    if evidence_path is None:
        return ValueError(
            f"{path}: the tables are a contradiction: no state is possible, so Z = 0. "
            "Check their zeros."
        )
    return ValueError(
        f"{evidence_path}: the evidence contradicts the model: no state is possible, so Z = 0. "
        "Check the observed states against the zeros of the tables."
    )
