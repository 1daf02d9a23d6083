"""Liger's model with its kernels derived, against the same with the bindings and a fused backward.

A step's time varies between processes, so both run in one, and take turns. It needs a GPU.
"""

from __future__ import annotations

import argparse
import functools
import json
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

import thunder_ext
from thunder_ext import bindings

from ..arguments import output_file
from ..measuring import kernel_launches, wall_us
from . import definitions, worker
from .jobs import JOBS
from .ways import WAYS

_WARM_UP_RUNS, _RUNS_IN_A_TURN = 4, 3


def compared(name: str, job: str, turns: int) -> dict[str, dict[str, Any]]:
    """The figures of each way. Without a GPU the model is tiny, and simulated."""
    on_gpu = torch.cuda.is_available()
    model = definitions.build(name, tiny=not on_gpu)
    work = JOBS[job].prepare(model)
    expected = work.expected()
    if not JOBS[job].decodes:
        definitions.drop_masks(model)
    definitions.use_custom_kernels(model)
    rows, runs = {}, []
    # A derived op fuses its backward under the default options too.
    for way, known, compiled_as in (("derived", dict, "ours-original-backward"), ("bound", bindings.known, "ours")):
        runner = WAYS[compiled_as].runner(model)
        runs.append(functools.partial(work.run, runner))
        start = time.perf_counter()
        with mock.patch.object(bindings, "known", known):
            for _ in range(_WARM_UP_RUNS):
                runs[-1]()
            compiling_s = time.perf_counter() - start
            error = worker.checked_error(work.results(runner), expected, model)
        fused = [call for call in thunder_ext.explain(runner).calls if call.fused]
        if {bool(call.derived) for call in fused} != {way == "derived"}:
            raise RuntimeError(f"the calls that have fused are not all {way}")
        rows[way] = {"fused": len(fused), "error": error, "compiling_s": compiling_s}
    for row, (us, spread_us) in zip(rows.values(), wall_us(runs, _RUNS_IN_A_TURN, turns)):
        row |= {"ms": us / work.steps / 1e3, "spread_ms": spread_us / work.steps / 1e3}
    for row, run in zip(rows.values(), runs) if on_gpu else ():
        launches = kernel_launches(run)
        row |= {"kernel_ms": sum(us for _, us in launches) / work.steps / 1e3, "launches": len(launches) / work.steps}
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models.derived", description=__doc__)
    decoders = [name for name, model in definitions.MODELS.items() if model.is_decoder]
    parser.add_argument("--model", choices=decoders, default=decoders[0], help="(default: %(default)s)")
    parser.add_argument(
        "--job",
        choices=[name for name, job in JOBS.items() if job.for_decoders],
        default="train",
        help="(default: %(default)s)",
    )
    parser.add_argument("--turns", type=int, default=100, help="of three steps each (default: %(default)s)")
    parser.add_argument("--json", type=output_file, help="write the figures to this file")
    options = parser.parse_args(argv)
    if options.turns < 2:
        parser.error("a spread takes at least two turns")
    if not torch.cuda.is_available():
        parser.error("Liger's kernels need a CUDA GPU")
    rows = compared(options.model, options.job, options.turns)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    for way, row in rows.items():
        print(f"{way}:", ", ".join(f"{figure} {value:.4g}" for figure, value in row.items()))
    print(f"derived takes {rows['derived']['ms'] / rows['bound']['ms']:.3f}× the time of bound")


if __name__ == "__main__":
    main()
