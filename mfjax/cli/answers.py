"""A result of inference, as the command writes it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mfjax.cli.session import inert
from mfjax.methods.base import Result
from mfjax.models.base import Model


def plain(values: Any) -> Any:
    """Convert to lists, with None for the numbers that JSON does not have."""
    values = np.asarray(values)
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def names_of(model: Model) -> dict[str, Sequence]:
    return {text: value for text in ("names", "labels") if (value := getattr(model, text))}


def as_arrays(result: Result, error: Any) -> dict[str, Any]:
    names = "mean", "marginals", "log_z", "converged", "steps", "residual", "entropy"
    arrays = {name: getattr(result, name) for name in names} | {"method": result.method.name}
    return arrays if error is None else arrays | {"estimated_error": error}


def as_object(result: Result, error: Any, model: Model) -> dict[str, Any]:
    def trimmed(rows: list, depth: int) -> list:
        if depth:
            return [trimmed(member, depth - 1) for member in rows]
        return [row[:count] for row, count in zip(rows, model.state_counts.tolist())]

    return names_of(model) | {
        "method": result.method.name,
        "converged": result.converged.tolist(),
        "log_z": plain(result.log_z),
        "steps": result.steps.tolist(),
        "residual": plain(result.residual),
        "entropy": plain(result.entropy),
        "estimated_error": None if error is None else plain(error),
        "marginals": trimmed(plain(result.marginals), result.log_z.ndim),
    }


def as_text(result: Result, error: Any, model: Model) -> str:
    lines = [f"model      {model!r}", f"method     {result.method.name}"]
    names, labels = model.names, model.labels
    for index in np.ndindex(result.log_z.shape):
        if index:
            lines += ["", f"member     {', '.join(map(str, index))}"]
        if result.stage is not None:
            lines.append(f"method     {result.method.stages[result.stage[index]].method.name}")  # type: ignore[attr-defined]
        verdict, steps = "yes" if result.converged[index] else "NO", result.steps[index]
        lines += [
            f"converged  {verdict}" + (f", after {steps} steps" if steps else ""),
            f"ln Z       {result.log_z[index]:.10g}",
        ]
        if result.log_z_error is not None and math.isfinite(result.log_z_error[index]):
            lines[-1] += f" ± {result.log_z_error[index]:.2g}"
        if math.isfinite(result.log_z[index]):
            lines.append(f"entropy    {result.entropy[index]:.7g}")
            if error is not None:
                lines.append(
                    f"error      {error[index]:.2g} (estimated mean error of the marginals)"
                )
            lines += ["", "variable   probability of each state"]
            for variable, row in enumerate(result.marginals[index].tolist()):
                cells = [f"{p:.6f}" for p in row[: model.state_counts[variable]]]
                if labels:
                    cells = [f"{label}={p}" for label, p in zip(labels[variable], cells) if label]
                lines.append(
                    inert(f"{names[variable] if names else variable:<10} " + "  ".join(cells))
                )
    return "\n".join(lines)


def why_it_failed(result: Result, is_default: bool) -> str:
    name, failed = result.method.name, ~result.converged
    where = f" on {failed.sum():,} of {failed.size:,} members" if failed.ndim else ""
    if result.contradiction.any():
        count = result.contradiction.sum()
        return f"{name} failed{where}: for {count:,}, the evidence contradicts the model. Check it."
    if (result.log_z == -np.inf).any():
        return f"{name} found no feasible start that avoids every zero{where}. Try --method bethe."
    if is_default and result.error is not None:
        return f"No answer passed the default's tests{where}. Raise --budget, or name a --method."
    core = result.method.core
    remedy = "Raise --max-steps, loosen --tol, or try" if core.ITERATES else "Try"
    return (
        f"{name} did not converge{where}: the residual is {result.residual.max():.1e}. "
        f"{remedy} another --method."
    )
