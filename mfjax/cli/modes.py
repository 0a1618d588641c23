"""`mfjax mode`."""

import json
import math
from pathlib import Path

import jax
import numpy as np

from mfjax.cli.answers import names_of, plain
from mfjax.cli.inference import contradiction, read_problem
from mfjax.cli.outputs import check_outputs, write_together
from mfjax.cli.session import DONE, NOT_CONVERGED, complain, inert
from mfjax.io.uai_queries import format_map
from mfjax.maximising import Mode, mode
from mfjax.methods.compatibility import method_named
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.search.combined import CHAINS
from mfjax.models.base import Model
from mfjax.progress import progress_bar


def run(
    path: Path,
    evidence_path: Path | None,
    name: str | None,
    sweeps: int | None,
    as_json: bool,
    output: Path | None,
) -> int:
    method = None if name is None else method_named(name)
    if sweeps is not None and not isinstance(method, Gibbs | None):
        raise ValueError(f"{name} makes no sweeps. Leave out --sweeps or --method.")
    if sweeps is not None or isinstance(method, Gibbs):
        method = Gibbs(0, CHAINS, Gibbs.sweeps if sweeps is None else sweeps)
    check_outputs([path, evidence_path], [output], None)
    model, evidence = read_problem(path, evidence_path)
    with progress_bar("mode", None, True):
        best = jax.device_get(mode(model, method, evidence))
    if (best.bound == -np.inf).all() and best.bound.size:
        raise contradiction(path, evidence_path)
    if (found := np.isfinite(best.log_weight)).all():
        write_together((output, lambda file: file.write(format_map(best.state, model).encode())))
    print(json.dumps(_as_object(best, model)) if as_json else _as_text(best, model))
    if found.all():
        return DONE
    complain(
        "No possible state was found"
        + (f" for {(~found).sum():,} of {found.size:,} members" if found.ndim else "")
        + ". Check the evidence against the zeros of the tables; then raise --sweeps."
        + (" No answer file was written." if output else "")
    )
    return NOT_CONVERGED


def _as_object(best: Mode, model: Model) -> dict[str, object]:
    known = np.isfinite(np.asarray(best.state))
    state = np.where(known, np.nan_to_num(best.state).astype(int), np.array(None)).tolist()
    numbers = {"log_weight": plain(best.log_weight), "bound": plain(best.bound)}
    return names_of(model) | {"state": state} | numbers


def _as_text(best: Mode, model: Model) -> str:
    lines, text = [f"model       {model!r}"], names_of(model)
    for index in np.ndindex(best.bound.shape):
        if index:
            lines += ["", f"member      {', '.join(map(str, index))}"]
        log_weight, bound, state = best.log_weight[index], best.bound[index], best.state[index]
        is_found = math.isfinite(log_weight)
        lines += [
            f"log_weight  {log_weight:.10g}",
            f"bound       {bound:.10g}"
            + (" (proven best)" * bool(is_found and bound == log_weight)),
        ]
        values = [f"{value:.0f}" for value in state] if is_found else ["none"]
        if is_found and "labels" in text:
            numbers = model.variables.numbered(state).astype(int)
            values = [labels[number] for labels, number in zip(text["labels"], numbers)]
        if is_found and "names" in text:
            values = [f"{name}={value}" for name, value in zip(text["names"], values)]
        lines.append(inert("state       " + " ".join(values)))
    return "\n".join(lines)
