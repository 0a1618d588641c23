"""The commands and their options. JAX is imported only once there is work to do."""

import gc
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from mfjax import __version__
from mfjax.cli.session import session
lazy from mfjax.cli import comparison, fitting, inference, modes
lazy from mfjax.cli import contacts as families

app = typer.Typer(
    help="Mean field inference and Boltzmann machine learning. "
    "Exit status: 0 done, 1 not converged, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ModelFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A .uai, .LG, .fg, .bif or .npz file; text may be gzipped."
    ),
]
Evidence = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="States by name, in .json or .csv; or UAI evidence."),
]
Tol = Annotated[float | None, typer.Option(help="How closely the equation must hold.")]
MaxSteps = Annotated[int | None, typer.Option(help="When to give up.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the result, as .png, .pdf or .svg.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mfjax {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog="Example: mfjax infer examples/triangle.uai")
def infer(
    model: ModelFile,
    method: Annotated[
        str | None,
        typer.Option(
            "--method",
            "-m",
            help="naive, tap, plefkaN, adaptive-tap, bethe, trw, edge-deletion, exact or gibbs. "
            "By default, exact if that is cheap, and else the first that passes a test.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The effort for each model; about 10 by default."),
    ] = None,
    clamp: Annotated[
        int, typer.Option(metavar="K", help="Sum exactly over the K most central variables.")
    ] = 0,
    restarts: Annotated[int, typer.Option(help="Try this many more starts.")] = 0,
    estimate: Annotated[
        bool, typer.Option(help="Estimate the error, which can take longer than the answer.")
    ] = True,
    evidence: Evidence = None,
    tol: Tol = None,
    max_steps: MaxSteps = None,
    json: Json = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the answer's arrays, as .npz."),
    ] = None,
    pr: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write log10 Z in the UAI format.")
    ] = None,
    mar: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the marginals in the UAI format.")
    ] = None,
    plot: Plot = None,
) -> None:
    """Estimate the marginals and ln Z of a model, or of a batch."""
    with session():
        request = inference.Request(method, clamp, restarts, tol, max_steps, estimate, budget)
        status = inference.run(
            model, evidence, request, inference.Outputs(json, output, pr, mar, plot)
        )
    raise typer.Exit(status)


@app.command(epilog="Example: mfjax mode examples/triangle.uai")
def mode(
    model: ModelFile,
    method: Annotated[
        str | None,
        typer.Option(
            "--method", "-m", help="As for infer. By default, exact if affordable, else annealing."
        ),
    ] = None,
    sweeps: Annotated[
        int | None, typer.Option(help="Anneal for this many sweeps, instead of about 1,000.")
    ] = None,
    evidence: Evidence = None,
    json: Json = False,
    map: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the state in the UAI format.")
    ] = None,
) -> None:
    """Find the most probable state of a model, or of each of a batch."""
    with session():
        status = modes.run(model, evidence, method, sweeps, json, map)
    raise typer.Exit(status)


@app.command(epilog="Example: mfjax compare examples/triangle.uai")
def compare(
    model: ModelFile,
    evidence: Evidence = None,
    tol: Tol = None,
    max_steps: MaxSteps = None,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Run every method that fits a model, side by side."""
    with session():
        status = comparison.run(model, evidence, tol, max_steps, json, plot)
    raise typer.Exit(status)


@app.command(epilog="Example: mfjax fit examples/symptoms.csv -o symptoms.npz")
def fit(
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="A CSV, TSV or .npy table; it may be gzipped."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="MODEL", help="Where to save the model."),
    ] = None,
    edges: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the coupled pairs and their errors, as CSV."),
    ] = None,
    coding: Annotated[str, typer.Option(help="Of the edges' weights: -1/1 or 0/1.")] = "-1/1",
    columns: Annotated[
        list[str] | None,
        typer.Option(help="Use only these: names, or numbers from 1, between commas."),
    ] = None,
    drop: Annotated[list[str] | None, typer.Option(help="Leave these columns out.")] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether the first row holds names.")
    ] = None,
    separator: Annotated[
        str | None, typer.Option(help="A character, or tab, space, or none for rows like 01101.")
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(help="Values that mean missing, such as -99.")
    ] = None,
    categorical: Annotated[
        bool | None,
        typer.Option("--categorical/--binary", help="By default, told from the values."),
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(help="By default, chosen on held-out rows.")
    ] = None,
    l1: Annotated[bool, typer.Option("--l1", help="Penalise |w| instead of w².")] = False,
    sparse: Annotated[
        bool, typer.Option("--sparse", help="Couple only the pairs that the data supports.")
    ] = False,
    stage: Annotated[
        str | None, typer.Option(help="End with exact, mean-field, pseudolikelihood or moments.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the folds and the chains.")] = 0,
    json: Json = False,
    plot: Plot = None,
) -> None:
    """Fit an Ising model to a binary table, or a Potts model to categories."""
    with session():
        lists = {"columns": columns, "drop": drop, "missing": missing}
        reading = {
            name: [part.strip() for option in given or [] for part in option.split(",")]
            for name, given in lists.items()
        } | {"categorical": categorical, "header": header, "separator": separator}
        options = {"penalty": penalty, "l1": l1, "sparse": sparse, "stage": stage, "seed": seed}
        outputs = fitting.Outputs(output, edges, plot, coding, json)
        status = fitting.run(data, outputs, reading, options)
    raise typer.Exit(status)


@app.command(epilog="Example: mfjax contacts examples/family.fasta -o scores.csv")
def contacts(
    alignment: Annotated[
        Path,
        typer.Argument(
            metavar="ALIGNMENT", help="FASTA, A2M, A3M, Stockholm, Clustal or rows; gzipped or not."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the scores here, as CSV."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the Potts model, as .npz.")
    ] = None,
    mutations: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the effect of each mutation of the query, as CSV."
        ),
    ] = None,
    mutant: Annotated[
        list[str] | None, typer.Option(help="Score only this one, such as A42G or A42G:T50S.")
    ] = None,
    samples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write new sequences, as FASTA.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, max=10**6, help="How many to sample.")] = 1000,
    plot: Plot = None,
    stage: Annotated[
        str | None,
        typer.Option(
            help="mean-field, the default for contacts alone; pseudolikelihood, that for a model "
            "or mutations; or moments, that for samples."
        ),
    ] = None,
    score: Annotated[
        str, typer.Option(help="frobenius, or di for direct information.")
    ] = "frobenius",
    with_gaps: Annotated[
        bool, typer.Option("--with-gaps", help="Count the gap's couplings in the norm.")
    ] = False,
    identity: Annotated[
        float | None,
        typer.Option(
            help="From which sequences share their weight; 0.8, or for mean field it adapts."
        ),
    ] = None,
    pseudocount: Annotated[
        float | None, typer.Option(help="For mean field, the share of even frequencies: 0.8.")
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(help="For the other stages; by default the published one.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the chains.")] = 0,
    alphabet: Annotated[
        str | None, typer.Option(help="protein or rna; by default it is recognised.")
    ] = None,
) -> None:
    """Predict the contacts of a protein or RNA from an alignment of its family."""
    with session(float64=False):
        outputs = families.Outputs(output, model, mutations, samples, plot)
        asked = families.Questions(score, with_gaps, mutant or [], count)
        options = {"stage": stage, "identity": identity, "seed": seed}
        options |= {"pseudocount": pseudocount, "penalty": penalty}
        status = families.run(alignment, alphabet, outputs, asked, options)
    raise typer.Exit(status)


def main() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    if hasattr(signal, "SIGPIPE"):  # a closed pipe ends the command quietly, as it does any other
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="mfjax")
