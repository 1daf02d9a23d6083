"""Checks and times whole Hugging Face models with random weights, each way, in one run."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import math
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from ..arguments import output_file, output_folder
from . import tables
from .cases import WAY_GROUPS, Case, in_batches, select
from .definitions import FORMS, MODELS
from .floor import measure_rates
from .jobs import JOBS
from .running import Row, Settings, cores, run_batch
from .ways import WAYS


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--forms", nargs="+", choices=FORMS, help="`custom` has Liger's kernels, and needs a GPU")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=[*WAY_GROUPS, *WAYS],
        default=["quick"],
        metavar="WAY",
        help="of %(choices)s (default: quick, which is eager, Liger, and both compilers in the job's usual mode)",
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="PATTERN", help="leave out cases, such as '*.decode_*.custom.compile*'"
    )
    parser.add_argument("--list", action="store_true", help="only show the batches of cases")
    parser.add_argument("--at-once", type=int, help="cases that compile at once (default: as cores and memory allow)")
    parser.add_argument(
        "--limit", type=float, default=math.inf, metavar="SECONDS", help="give up a case that has not compiled by then"
    )
    parser.add_argument("--caches", type=output_folder, metavar="DIR", help="keep the compilers' caches here")
    parser.add_argument("--profile", type=output_folder, metavar="DIR", help="write each case's profile and log here")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the rows here, as they come")
    options = parser.parse_args(arguments)
    if not options.limit > 0 or (options.at_once is not None and options.at_once < 1):
        parser.error("--limit must be above 0, and --at-once at least 1")
    runnable = FORMS if torch.cuda.is_available() or options.list else ("written",)
    if not set(forms := options.forms or runnable) <= set(runnable):
        parser.error("the custom form needs a CUDA GPU for Liger's kernels")
    options.cases = [
        case
        for case in select(options.model, options.jobs, forms, options.ways)
        if not any(fnmatch.fnmatchcase(str(case), pattern) for pattern in options.skip)
    ]
    if not options.cases:
        parser.error("no case is left with these models, forms, jobs and ways")
    return options


def _batches(cases: Sequence[Case], at_once: int | None) -> list[list[Case]]:
    is_limited = at_once is None and torch.cuda.is_available()
    return in_batches(cases, at_once or cores(), torch.cuda.mem_get_info()[0] / 1e9 if is_limited else math.inf)


def _rows(batches: Sequence[Sequence[Case]], settings: Settings) -> Iterator[Row]:
    with Progress(console=Console(stderr=True)) as progress:
        compiling, timing = (progress.add_task(task, total=sum(map(len, batches))) for task in ("Compiled", "Timed"))
        for batch in batches:
            for row in run_batch(batch, settings, lambda case: progress.advance(compiling)):
                progress.advance(timing)
                yield row


def _write_whole(path: Path, content: Any) -> None:
    """A run that is killed meanwhile leaves the earlier file."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    batches = _batches(options.cases, options.at_once)
    if options.list:
        print("\n\n".join("\n".join(map(str, batch)) for batch in batches))
        return 0
    print(f"{len(options.cases)} cases, in batches of {[len(batch) for batch in batches]}", file=sys.stderr)
    rates = measure_rates()
    torch.cuda.empty_cache()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    rows: list[Row] = []
    run = {"gpu": gpu, "torch": torch.__version__, **dataclasses.asdict(rates), "rows": rows}
    settings = Settings(options.caches, options.profile, options.limit)
    # An interrupted run still shows what it has.
    with contextlib.suppress(KeyboardInterrupt):
        for row in _rows(batches, settings):
            rows.append(row | rates.floor(row["flops"], row["weight_bytes"]) if "flops" in row else row)
            print(tables.line(rows[-1]), file=sys.stderr, flush=True)
            if options.json is not None:
                _write_whole(options.json, run)
    where = f"{gpu}, bfloat16" if gpu else "No GPU: tiny models, whose results are checked and whose times mean nothing"
    print(f"{where}; torch {torch.__version__}\n{rates}\n\n{tables.table(rows)}")
    return int(len(rows) < len(options.cases) or any("failure" in row for row in rows))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
