"""Checks and times the forward of each chain, each way, in one run."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .chains import CHAINS
from .run import run_chain
from .ways import WAYS


def table(rows: list[dict[str, Any]]) -> str:
    ways = list(dict.fromkeys(row["way"] for row in rows))
    cells = {
        (row["chain"], row["way"]): f"{row['us']:.0f}"
        + (f" ±{row['spread_us']:.0f} ({row['kernels']})" if row["kernels"] else "")
        for row in rows
    }
    chains = dict.fromkeys(row["chain"] for row in rows)
    lines = [["µs (kernels)", *ways], *([chain, *(cells[chain, way] for way in ways)] for chain in chains)]
    return "\n".join(f"{first:18}" + "".join(f"{cell:>16}" for cell in rest) for first, *rest in lines)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--chains", nargs="+", choices=list(CHAINS), default=list(CHAINS), metavar="CHAIN")
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=1, help="chains that compile at once; each needs up to 6 GB")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args(arguments)
    if options.tokens < 4 or options.hidden < 4 or options.jobs < 1:
        parser.error("--tokens and --hidden must be at least 4, and --jobs at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU; `make demo` shows fusion without one")
    return options


def main() -> int:
    options = parse()
    rows, failed = [], False
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        for start in range(0, len(options.chains), options.jobs):
            names = options.chains[start : start + options.jobs]
            shared = options, manager.Lock(), manager.Barrier(len(names))
            with ProcessPoolExecutor(len(names), context) as pool:
                for name, result in [(name, pool.submit(run_chain, name, *shared)) for name in names]:
                    try:
                        rows += result.result()
                        print(f"{name}: done", file=sys.stderr)
                    except Exception as error:
                        print(f"{name}: FAILED: {error}", file=sys.stderr)
                        failed = True
    sizes = f"{options.dtype}, {options.tokens} tokens, hidden size {options.hidden}"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {sizes}")
    print(table(rows))
    if options.json is not None:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
