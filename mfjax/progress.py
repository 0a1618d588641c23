"""A progress bar that shows only on a terminal, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

LESS = "a lower budget, or a cheaper method, takes less"


@contextmanager
def progress_bar(label: str, total: int | None, wanted: bool) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    shown = wanted and console.is_terminal
    with Progress(console=console, transient=True, disable=not shown, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
