"""Checks and times each chain, each way, forward and in training, in one run."""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import queue
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from .arguments import output_file
from .chains import CHAINS
from .run import Shared, run_chain
from .tables import summary, table
from .ways import MODES, WAYS

Task = tuple[str, Sequence[str]]


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384, help="default: %(default)s")
    parser.add_argument("--hidden", type=int, default=4096, help="default: %(default)s")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        type=_dtype_name,
        default="bfloat16",
        help="or bf16, fp16, fp32 (default: %(default)s)",
    )
    parser.add_argument(
        "--chains",
        nargs="+",
        choices=list(CHAINS),
        default=list(CHAINS),
        metavar="CHAIN",
        help="of %(choices)s (default: all)",
    )
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS), help="the floor is always given")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--jobs", type=int, help="processes that compile at once (default: as cores and memory allow)")
    parser.add_argument("--json", type=output_file, help="also write the rows to this file")
    options = parser.parse_args(arguments)
    if options.tokens < 4 or options.hidden < 4 or (options.jobs is not None and options.jobs < 1):
        parser.error("--tokens and --hidden must be at least 4, and --jobs at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU; `make demo` shows fusion without one")
    return options


def _dtype_name(given: str) -> str:
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(given, given)


def _jobs(options: argparse.Namespace) -> int:
    bytes_each = 2**30 + 32 * options.tokens * options.hidden * getattr(torch, options.dtype).itemsize
    return max(1, min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // bytes_each))


def run_all(options: argparse.Namespace) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and a line for each thing that failed."""
    training = [mode for mode in MODES[1:] if mode in options.modes]
    tasks: list[Task] = [(name, ["forward"]) for name in options.chains if "forward" in options.modes]
    tasks += [(name, training) for name in options.chains if training and CHAINS[name].trained]
    rows, failures, jobs = [], [], options.jobs or _jobs(options)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, Progress(console=Console(stderr=True)) as progress:
        bar = progress.add_task("Compiling", total=sum(len(modes) * len(options.ways) for _, modes in tasks))
        for batch in (tasks[start : start + jobs] for start in range(0, len(tasks), jobs)):
            shared = Shared(manager.Lock(), manager.Barrier(len(batch)), manager.Queue())
            with ProcessPoolExecutor(len(batch), context) as pool:
                results = [pool.submit(run_chain, *task, options, shared) for task in batch]
                while not all(result.done() for result in results) or not shared.news.empty():
                    with contextlib.suppress(queue.Empty):
                        what, failure = shared.news.get(timeout=0.2)
                        progress.update(bar, advance=1, description=what)
                        failures += [f"{what}: {failure}"] if failure else []
            for (name, modes), result in zip(batch, results):
                if result.exception() is None:
                    rows += result.result()
                else:
                    failures.append(f"{name}, {modes[0]}: {result.exception()}")
    return rows, failures


def main() -> int:
    options = parse()
    rows, failures = run_all(options)
    if options.json is not None:
        options.json.write_text(json.dumps(rows, indent=1))
    sizes = f"{options.dtype}, {options.tokens} tokens, hidden size {options.hidden}"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sizes}")
    print("µs ±spread (kernels); ~ marks approximate math")
    for mode in (mode for mode in MODES[:2] if any(row["mode"].startswith(mode) for row in rows)):
        print(f"\n{table(rows, mode)}")
    print(f"\n{summary(rows)}")
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
