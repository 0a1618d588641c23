"""`mfjax fit`."""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from mfjax.cli.outputs import as_csv, check_outputs, picture, write_together
from mfjax.cli.session import DONE, NOT_CONVERGED, complain, inert
from mfjax.io import format_of
from mfjax.io.files import naming
from mfjax.io.table import load_table
from mfjax.learning.fitting import disagreement, fit
from mfjax.learning.network import scale_of
from mfjax.learning.report import Fit

STRONGEST = 10  # couplings to show


class Outputs(NamedTuple):
    model: Path | None
    edges: Path | None
    plot: Path | None
    coding: str
    as_json: bool


def run(
    path: Path,
    outputs: Outputs,
    reading: dict[str, Any],
    options: dict[str, Any],
) -> int:
    if not outputs.model and not outputs.edges:
        raise ValueError("There is nowhere to save the fit. Give --output, --edges or both.")
    check_outputs([path], list(outputs[:2]), outputs.plot)
    write: Any = outputs.model and format_of(outputs.model).write
    table = load_table(path, **reading)
    scale_of(outputs.coding, table.labels is not None)
    labels = table.names or tuple(str(number + 1) for number in range(table.values.shape[1]))
    with naming(path):
        found = fit(table._replace(names=labels), **options)

    def draw(plot: Any, axes: Any) -> None:
        (plot.network if options["sparse"] else plot.couplings)(axes, found.model)

    if found.converged:
        write_together(
            (outputs.model, lambda file: write(found.model.replace(names=table.names), file)),
            (outputs.edges, lambda file: file.write(_edges(found, outputs.coding).encode())),
            picture(outputs.plot, 1, draw),
        )

    report = {"read_as": table.reading} | _report(found, labels)
    print(json.dumps(report) if outputs.as_json else _as_text(report))
    if found.converged:
        return DONE
    complain(f"{disagreement(found)} It was not saved. Raise --penalty.")
    return NOT_CONVERGED


def _edges(found: Fit, coding: str) -> str:
    try:
        columns = found.edge_list(coding).columns()
    except ValueError as error:  # which should not cost the fit
        complain(f"The edges are saved without errors. {error}")
        columns = found.edge_list(coding, errors=False).columns()
    return as_csv(columns, zip(*columns.values()))


def _report(found: Fit, labels: tuple[str, ...]) -> dict[str, Any]:
    edges = found.edge_list(errors=False)
    first = zip(edges.source[:STRONGEST], edges.target, edges.weight)
    strongest = [[labels[a], labels[b], weight.item()] for a, b, weight in first]
    report = {one.name: getattr(found, one.name) for one in fields(found)[1:] if one.repr}
    return report | {"columns": labels, "edges": len(edges.weight), "strongest": strongest}


def _as_text(report: dict[str, Any]) -> str:
    lines = [
        f"read as     {'; '.join(report['read_as'])}",
        f"data        {report['rows']:,} rows of {len(report['columns']):,} columns, "
        f"{report['missing']:,} values missing",
        f"stages      {', '.join(report['stages']) or 'none'}",
        f"penalty     {report['penalty']:.3g}",
        f"edges       {report['edges']:,} of {math.comb(len(report['columns']), 2):,} pairs",
    ]
    if report["held_out_score"] is not None:
        lines.append(f"held out    {report['held_out_score']:.4f} nats a row")
    if report["mean_error"] is not None:
        lines.append(
            "moments     off by {mean_error:.4f} for units, {pair_error:.4f} for pairs".format(
                **report
            )
        )
    if report["constant"]:
        lines.append(f"constant    {', '.join(report['constant'])}")
    lines += ["", "strongest couplings"]
    lines += [f"{value:+10.4f}  {a} ~ {b}" for a, b, value in report["strongest"]]
    return "\n".join(map(inert, lines))
