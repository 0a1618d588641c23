"""`mfjax infer`."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mfjax.cli.session import DONE, NOT_CONVERGED, complain, inert
from mfjax.inference import infer
from mfjax.io import load
from mfjax.io.files import replacing
from mfjax.io.uai_queries import format_mar, format_pr, load_evidence
from mfjax.methods.base import Result
from mfjax.methods.support import method_named
from mfjax.models.base import Model


def run(
    path: Path,
    method_name: str,
    evidence_path: Path | None,
    tol: float | None,
    max_steps: int | None,
    as_json: bool,
    pr: Path | None,
    mar: Path | None,
) -> int:
    method = method_named(method_name)
    model, evidence = read_problem(path, evidence_path)
    require_distinct(path, evidence_path, pr, mar)
    result = jax.device_get(infer(model, method, evidence, tol=tol, max_steps=max_steps))
    if result.contradiction.all() and result.log_z.size:
        raise contradiction(path, evidence_path)
    if result.converged.all():
        with ExitStack() as files:
            if pr:
                files.enter_context(replacing(pr)).write(format_pr(result).encode())
            if mar:
                files.enter_context(replacing(mar)).write(format_mar(result, model).encode())

    print(json.dumps(_as_object(result, model)) if as_json else _as_text(result, model))
    if result.converged.all():
        return DONE
    complain(_failure(result) + (" No answer file was written." if pr or mar else ""))
    return NOT_CONVERGED


def read_problem(path: Path, evidence_path: Path | None) -> tuple[Model, np.ndarray | None]:
    model = load(path)
    return model, None if evidence_path is None else load_evidence(evidence_path, model)


def require_distinct(*paths: Path | None) -> None:
    named = [path.resolve() for path in paths if path]
    if len(set(named)) < len(named):
        raise ValueError("One file is named twice, and would be overwritten. Choose another name.")


def contradiction(path: Path, evidence_path: Path | None) -> ValueError:
    if evidence_path is None:
        return ValueError(
            f"{path}: the tables are a contradiction: no state is possible, so Z = 0 and there "
            "are no marginals. Check their zeros."
        )
    return ValueError(
        f"{evidence_path}: the evidence contradicts the model: no state is possible, so Z = 0 and "
        "there are no marginals. Check the observed states against the zeros of the tables."
    )


def plain(values: Any) -> Any:
    """Convert to lists, with None for the numbers that JSON does not have."""
    values = np.asarray(values)
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _as_object(result: Result, model: Model) -> dict[str, Any]:
    def trimmed(rows: list, depth: int) -> list:
        if depth:
            return [trimmed(member, depth - 1) for member in rows]
        return [row[:count] for row, count in zip(rows, model.state_counts.tolist())]

    names = {"names": model.names} if getattr(model, "names", None) else {}  # type: ignore[attr-defined]
    return names | {
        "method": result.method.name,
        "converged": result.converged.tolist(),
        "log_z": plain(result.log_z),
        "steps": result.steps.tolist(),
        "residual": plain(result.residual),
        "marginals": trimmed(plain(result.marginals), result.log_z.ndim),
    }


def _as_text(result: Result, model: Model) -> str:
    lines = [f"model      {model!r}", f"method     {result.method.name}"]
    names = getattr(model, "names", None)
    for index in np.ndindex(result.log_z.shape):
        if index:
            lines += ["", f"member     {', '.join(map(str, index))}"]
        verdict = "yes" if result.converged[index] else "NO"
        lines += [
            f"converged  {verdict}, after {result.steps[index]} steps",
            f"ln Z       {result.log_z[index]:.10g}",
        ]
        if math.isfinite(result.log_z[index]):
            lines += ["", "variable   probability of each state"]
            for variable, row in enumerate(result.marginals[index].tolist()):
                states = row[: model.state_counts[variable]]
                label = inert(names[variable]) if names else variable
                lines.append(f"{label:<10} " + "  ".join(f"{p:.6f}" for p in states))
    return "\n".join(lines)


def _failure(result: Result) -> str:
    name, failed = result.method.name, ~result.converged
    where = f" on {failed.sum():,} of {failed.size:,} members" if failed.ndim else ""
    if result.contradiction.any():
        count = result.contradiction.sum()
        return f"{name} failed{where}: for {count:,}, the evidence contradicts the model. Check it."
    if (result.log_z == -np.inf).any():
        return f"{name} found no feasible start that avoids every zero{where}. Try --method bethe."
    return (
        f"{name} did not converge{where}: the residual is {result.residual.max():.1e}. "
        "Raise --max-steps, loosen --tol, or try another method."
    )
