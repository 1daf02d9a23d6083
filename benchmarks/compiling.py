"""Times how long Qwen3-0.6B takes to compile, beside torch.compile: with empty caches, and in a second process."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .arguments import output_file
from .measuring import cache_variables, relative_error, synchronize
from .models.definitions import build

LENGTHS = (1024, 896, 768, 1000, 333, 512, 97, 640, 64)
JOBS = ("train", "decode")
# `dynamo` only captures. `custom` is `ours` on the model with its norms, ropes and activations as custom ops.
WAYS = ("compile", "ours", "custom", "dynamo")
# Against eager in the same dtype. In bfloat16, eager itself is this far from float32 after 28 layers.
LIMITS = {torch.bfloat16: 6e-2, torch.float32: 1e-4}


@dataclass(frozen=True)
class Case:
    job: str
    way: str
    layers: int
    lengths: Sequence[int]
    small: bool


def _compiled(model: Any, case: Case) -> Any:
    on_gpu = torch.cuda.is_available()
    mode = "reduce-overhead" if case.job == "decode" and on_gpu else None
    if case.way == "dynamo" or (case.way == "compile" and not on_gpu):
        return torch.compile(model, backend="eager" if case.way == "dynamo" else "aot_eager")
    if case.way == "compile":
        return torch.compile(model, mode=mode)
    return torch.compile(model, backend="thunder_ext", mode=mode, options=None if on_gpu else {"simulate": True})


def _training(model: Any, length: int) -> Callable[[Any], list[torch.Tensor]]:
    ids = torch.randint(model.config.vocab_size, (4, length), device=model.device)

    def step(runner: Any) -> list[torch.Tensor]:
        loss = runner(input_ids=ids, labels=ids, use_cache=False).loss
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        return [loss.detach(), *gradients[:2]]

    return step


def _decoding(model: Any) -> Callable[[Any], list[torch.Tensor]]:
    ids = torch.randint(model.config.vocab_size, (1, 17), device=model.device)
    caches = [transformers.StaticCache(model.config, max_cache_len=256) for _ in range(3)]
    with torch.no_grad():
        for cache in caches:
            model(input_ids=ids[:, :-1], past_key_values=cache)
    unused = iter(caches)

    @torch.no_grad()
    def step(runner: Any) -> list[torch.Tensor]:
        return [runner(input_ids=ids[:, -1:], past_key_values=next(unused)).logits.clone()]

    return step


def _timed(step: Callable[[Any], list[torch.Tensor]], runner: Any, model: Any) -> float:
    """Seconds. Eager comes second, so that it warms nothing up for this size."""
    synchronize()
    start = time.perf_counter()
    got = step(runner)
    synchronize()
    seconds = time.perf_counter() - start
    if not (error := relative_error(got, step(model))) <= LIMITS[model.dtype]:
        raise RuntimeError(f"the relative error is {error:.2g}, above {LIMITS[model.dtype]}")
    return seconds


@contextlib.contextmanager
def _with_custom_ops(model: Any) -> Iterator[None]:
    from examples import model_ops

    with model_ops.patched(model), model_ops.registered(backward="fused"):
        yield


def _in_this_process(case: Case, caches: str, lengths: Sequence[int]) -> dict[str, Any]:
    os.environ.update(cache_variables(Path(caches)))
    model = build("qwen3-0.6b", tiny=case.small, num_hidden_layers=case.layers).train(case.job == "train")
    # torch.compile imports Inductor at the first call. So our import is on the clock too.
    start = time.perf_counter()
    thunder_ext = importlib.import_module("thunder_ext") if case.way in ("ours", "custom") else None
    importing = time.perf_counter() - start
    with _with_custom_ops(model) if case.way == "custom" else contextlib.nullcontext():
        steps = [_training(model, length) for length in lengths] if case.job == "train" else [_decoding(model)]
        # CUDA's own libraries start up for any way alike.
        steps[0](model)
        start = time.perf_counter()
        runner = _compiled(model, case)
        setup = importing + time.perf_counter() - start
        first, *later = [_timed(step, runner, model) for step in steps]
    report = thunder_ext and thunder_ext.explain(runner)
    if report is not None and not all(call.fused for call in report.calls):
        raise RuntimeError("a custom op did not fuse")
    return {"first_s": setup + first, "lengths_s": later, "recompilations": report and len(report.recompilations)}


def _in_a_new_process(case: Case, caches: str, lengths: Sequence[int]) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(_in_this_process, case, caches, lengths).result()
    print(f"{case.job}, {case.way}, {case.layers} layers: {figures['first_s']:.1f} s", file=sys.stderr, flush=True)
    return figures


def cases_of(jobs: Sequence[str], ways: Sequence[str], layers: Sequence[int], small: bool) -> list[Case]:
    """The peer takes minutes to compile for any length, and fewer layers matter only beside `dynamo`."""
    lengths = [length // 32 + 3 for length in LENGTHS[:4]] if small else LENGTHS
    return [
        Case(job, way, count, lengths if way in ("ours", "custom") and count == layers[0] else lengths[:1], small)
        for count in layers
        for job in jobs
        for way in ways
        if count == layers[0] or (job == jobs[0] and way in ("ours", "dynamo"))
    ]


def run(cases: Sequence[Case], at_once: int) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and a line for each case that failed."""
    rows, failures = [], []
    with tempfile.TemporaryDirectory() as folder:
        caches = [os.path.join(folder, str(number)) for number in range(len(cases))]
        with ThreadPoolExecutor(at_once) as pool:
            firsts = [pool.submit(_in_a_new_process, case, own, case.lengths) for case, own in zip(cases, caches)]
        # Only now, so that a quick case's second process does not meet a busier machine than a slow one's.
        with ThreadPoolExecutor(at_once) as pool:
            seconds = [pool.submit(_in_a_new_process, case, own, case.lengths[:1]) for case, own in zip(cases, caches)]
    for case, first, second in zip(cases, firsts, seconds):
        if (error := first.exception() or second.exception()) is not None:
            failures.append(f"{case.job}, {case.way}: {error!r}")
        else:
            rows.append(dataclasses.asdict(case) | first.result() | {"second_process_s": second.result()["first_s"]})
    return rows, failures


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [f"{'job':8}{'way':9}{'layers':>6}{'first s':>9}{'second process s':>18}  each further length, s"]
    for row in rows:
        further = " ".join(f"{seconds:.2f}" for seconds in row["lengths_s"])
        further += f" ({row['recompilations']} recompiled)" if further else ""
        times = f"{row['first_s']:9.1f}{row['second_process_s']:18.1f}"
        lines.append(f"{row['job']:8}{row['way']:9}{row['layers']:6}{times}  {further}".rstrip())
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--layers", nargs="+", type=int, default=[28, 4])
    parser.add_argument("--at-once", type=int, default=1, help="cases that compile side by side, at up to 20 GB each")
    parser.add_argument("--json", type=output_file, help="also write the rows to this file")
    options = parser.parse_args(arguments)
    if min(options.at_once, *options.layers) < 1:
        parser.error("--at-once and --layers must be at least 1")
    rows, failures = run(cases_of(options.jobs, options.ways, options.layers, small=not on_gpu), options.at_once)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    where = f"{torch.cuda.get_device_name()}, bfloat16" if on_gpu else "No GPU: a small model, simulated"
    print(f"{where}; torch {torch.__version__}\n{table(rows)}")
    if options.json is not None:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
