"""The files that a command writes: checked before the work, and put in place together."""

import csv
import importlib
import io
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from mfjax.cli.session import inert
from mfjax.io.files import naming, replacing, require_writable

PICTURES = (".png", ".pdf", ".svg")

Writer = Callable[[IO[bytes]], Any]


def check_outputs(inputs: list[Path | None], files: list[Path | None], plot: Path | None) -> None:
    named = [path.resolve() for path in (*inputs, *files, plot) if path]
    if len(set(named)) < len(named):
        raise ValueError("One file is named twice, and would be overwritten. Choose another name.")
    for path in filter(None, (*files, plot)):
        with naming(path):
            require_writable(path)
    if plot:
        if plot.suffix.lower() not in PICTURES:
            raise ValueError(f"{plot}: a picture's name must end in {', '.join(PICTURES)}.")
        importlib.import_module("mfjax.plot")


def write_together(*outputs: tuple[Path | None, Writer]) -> None:
    """Replace the named files only once all are written."""
    with ExitStack() as files:
        for path, write in outputs:
            if path:
                with naming(path):
                    write(files.enter_context(replacing(path)))


def picture(path: Path | None, panels: int, draw: Callable[..., Any]) -> tuple[Path | None, Writer]:
    """Return the output that calls `draw(mfjax.plot, *axes)`."""

    def write(file: IO[bytes]) -> None:
        plot = importlib.import_module("mfjax.plot")
        figure = plot.Figure(figsize=(5 * panels, 4.5), layout="constrained")
        draw(plot, *figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(file, format=Path(str(path)).suffix[1:].lower(), dpi=150)

    return path, write


def as_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run what starts like a formula
            return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + inert(value)
        return f"{value:.6g}" if isinstance(value, float) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue()
