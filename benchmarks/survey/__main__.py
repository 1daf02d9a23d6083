"""Count the Triton kernels of public projects that fuse with no binding, and compare them with the real ones.

It needs a GPU, and each project has to be importable. The status is 1 if a result differs or a trial fails.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from ..arguments import output_file
from .census import kernels_of
from .counting import TOLERANCES, Row, is_wrong, report
from .running import PROJECTS, Job, rows_of


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--projects", nargs="+", choices=PROJECTS, default=["liger"], help="(default: liger)")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help="only these, such as rms_norm")
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=[*TOLERANCES], help="(default: both)")
    parser.add_argument("--tokens", type=int, default=500, help="in each of three sequences (default: %(default)s)")
    parser.add_argument("--width", type=int, default=1000, help="(default: %(default)s)")
    parser.add_argument("--at-once", type=int, default=8, help="processes (default: %(default)s)")
    parser.add_argument("--limit", type=float, default=120, help="seconds for a trial (default: %(default)s)")
    parser.add_argument("--json", type=output_file, help="write each trial's row to this file")
    options = parser.parse_args(argv)
    projects = [PROJECTS[name] for name in options.projects]
    if unknown := {*(options.cases or ())}.difference(*(project.cases for project in projects)):
        known = ", ".join(sorted({name for project in projects for name in project.cases}))
        parser.error(f"these projects have no case {', '.join(sorted(unknown))}; choose from {known}")
    if min(options.tokens, options.width, options.at_once, options.limit) <= 0:
        parser.error("--tokens, --width, --at-once and --limit have to be positive")
    for package in (project.package for project in projects):
        if importlib.util.find_spec(package) is None:
            parser.error(f"{package} cannot be imported: install it, or put its checkout on PYTHONPATH")
    if not torch.cuda.is_available():
        parser.error("the real kernels need a CUDA GPU")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    jobs = [
        Job(project, case, options.dtypes, options.tokens, options.width)
        for project in options.projects
        for case in PROJECTS[project].cases
        if case in (options.cases or [case])
    ]
    rows: list[Row] = []
    with ThreadPoolExecutor(options.at_once) as pool:
        for done in as_completed([pool.submit(list, rows_of(job, options.limit)) for job in jobs]):
            rows += done.result()
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    for name in options.projects:
        kernels = kernels_of(PROJECTS[name].package, PROJECTS[name].files)
        for dtype in options.dtypes:
            own = [row for row in rows if (row["project"], row["dtype"]) == (name, dtype)]
            launched = {kernel for row in own for kernel, _ in row["launched"]}
            wanted = [kernel for kernel in kernels if not options.cases or kernel in launched]
            print(f"{name}, {dtype}:", "\n".join(report(own, wanted)))
    return int(any(is_wrong(row) or "failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
