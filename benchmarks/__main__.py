"""Time mfjax and its peers in one run, check that they agree, and write the manual's tables."""

import argparse
import importlib
import json
import os
import pkgutil
import re
import sys
import warnings
from pathlib import Path

import jax

import mfjax as mf
from benchmarks import jobs
from benchmarks.measure import Settings

JOBS = [module.name for module in pkgutil.iter_modules(jobs.__path__)]


def markdown(rows: list[dict]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row if column[0] != "_"))
    lines = [columns, ["---"] + ["--:"] * (len(columns) - 1)]
    lines += [[str(row.get(column, "–")) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="small inputs, to check agreement")
    parser.add_argument("--data", type=Path, help="a folder of data sets: see docs/benchmarks.md")
    parser.add_argument("--only", default="", help="part of the names of the rows to run")
    parser.add_argument("--json", type=Path, help="where to write all the rows")
    parser.add_argument("--plot", type=Path, help="where to draw the matrix")
    parser.add_argument("--pgmax", type=Path, help="a Python with pgmax==0.6.1 and jax==0.7.2")
    parser.add_argument("--densecrf", type=Path, help="a Python with pydensecrf2")
    parser.add_argument(
        "--write", type=Path, help="a folder of pages whose marked tables to replace"
    )
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}; choose from {', '.join(JOBS)}")

    if options.write and (options.quick or options.only):
        parser.error("--write would replace whole tables with parts; leave out --quick and --only")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share a GPU
    warnings.simplefilter("ignore", mf.ConvergenceWarning)  # the tables mark failures
    settings = Settings(options.quick, options.data, options.pgmax, options.densecrf, options.only)
    everything = {}
    for job in options.jobs or JOBS:
        module, rows = importlib.import_module(f"benchmarks.jobs.{job}"), []
        for row in module.rows(settings):
            print(
                job,
                *(row[key] for key in row if key[0] != "_"),
                sep=" | ",
                file=sys.stderr,
                flush=True,
            )
            rows.append(row)
            if options.json:  # at once, since a run may be cut short
                everything[job] = rows
                options.json.write_text(json.dumps(everything, indent=1, default=float))
        if not rows:
            print(f"{job}: skipped, since it needs --data, a peer, a GPU or a full run\n")
            continue
        jax.clear_caches()
        if options.plot and hasattr(module, "draw") and not options.quick:
            module.draw(rows, options.plot)
        marker, table = f"<!-- {job} {jax.default_backend()} -->\n", markdown(rows)
        print(marker + table, flush=True)
        for page in options.write.glob("*.md") if options.write else ():
            before, found, after = page.read_text("utf-8").partition(marker)
            if found:
                page.write_text(
                    before + marker + table + re.sub(r"\A(\|.*\n)*", "", after), "utf-8"
                )


if __name__ == "__main__":
    main()
