"""One case's process. It compiles and checks, says so, waits for its turn, and is then timed."""

from __future__ import annotations

import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from ..measuring import kernel_launches, relative_error, synchronize, wall_us
from . import definitions, profiles
from .cases import Case
from .floor import Demand
from .jobs import JOBS, Work
from .ways import WAYS

Figures = dict[str, Any]

# Against eager in the same dtype. In bfloat16, eager itself is 6e-2 from float32 after 28 layers.
LIMITS = {torch.bfloat16: 1e-1, torch.float32: 1e-4}
# With the first call and the check before them, these take CUDA graphs past their recording.
_WARM_UP_RUNS = 3
_SAMPLE_SECONDS, _TIMING_SECONDS = 0.15, 1.1
_FEWEST_SAMPLES, _MOST_PROFILED_RUNS = 3, 3


def checked_error(got: Sequence[Tensor], expected: Sequence[Tensor], model: Any) -> float:
    error = relative_error([result.to(model.device) for result in got], [each.to(model.device) for each in expected])
    if not error <= LIMITS[model.dtype]:
        raise RuntimeError(f"the relative error is {error:.2g}, above {LIMITS[model.dtype]}")
    return error


def prepare(case: Case) -> tuple[Work, Any, Figures]:
    """The work, and its runner: compiled, warm and checked."""
    job = JOBS[case.job]
    model = definitions.build(case.model, tiny=not torch.cuda.is_available())
    work = job.prepare(model)
    # This also starts CUDA's own libraries, for any way alike.
    expected = work.expected()
    demand = _demand(work, job.trains)
    _release_memory()
    if not job.decodes:
        definitions.drop_masks(model)
    if case.form == "custom":
        definitions.use_custom_kernels(model)
    start = time.perf_counter()
    runner = WAYS[case.way].runner(model)
    work.run(runner)
    synchronize()
    first_call_s = time.perf_counter() - start
    _release_memory()
    for _ in range(_WARM_UP_RUNS):
        work.run(runner)
    error = checked_error(work.results(runner), expected, model)
    _release_memory()
    return work, runner, {**demand, "first_call_s": first_call_s, "error": error, "graphs": _dynamo_graphs()}


def _demand(work: Work, trains: bool) -> Figures:
    with Demand() as demand:
        work.run_forward(work.model)
    # A product's backward is two products of its size.
    return {"flops": demand.flops * (3 if trains else 1) / work.steps, "weight_bytes": demand.weight_bytes}


def _dynamo_graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _release_memory() -> None:
    gc.collect()
    synchronize()
    torch.cuda.empty_cache()


def _peak_bytes(run: Callable[[], None]) -> int | None:
    """With the weights. A CUDA graph's replay allocates nothing, so all that its pool holds is counted."""
    if not torch.cuda.is_available():
        return None
    pooled = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() + sum(each["total_size"] - each["allocated_size"] for each in pooled)


def _seconds(run: Callable[[], None]) -> float:
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def measure(work: Work, runner: Any, profile: Path | None) -> Iterator[Figures]:
    """The wall time comes first: a profiler slows the launches after it, and may fail."""
    run = lambda: work.run(runner)
    graphs, peak_bytes = _dynamo_graphs(), _peak_bytes(run)
    seconds = _seconds(run)
    repeats = max(1, round(_SAMPLE_SECONDS / seconds))
    samples = max(_FEWEST_SAMPLES, int(_TIMING_SECONDS / (repeats * seconds)))
    ((us, spread_us),) = wall_us([run], repeats, samples)
    if _dynamo_graphs() != graphs:
        raise RuntimeError("it compiled again while it was timed")
    yield {"ms": us / work.steps / 1e3, "spread_ms": spread_us / work.steps / 1e3, "peak_bytes": peak_bytes}

    runs = min(repeats, _MOST_PROFILED_RUNS)
    steps = runs * work.steps

    def several_runs() -> None:
        for _ in range(runs):
            run()

    if launches := kernel_launches(several_runs) if torch.cuda.is_available() else []:
        yield {"kernel_ms": sum(us for _, us in launches) / steps / 1e3, "launches": len(launches) / steps}
    if profile is not None:
        with profile.open("w", encoding="utf-8") as file:
            print(profiles.kernel_table(launches, steps), end="\n\n", file=file, flush=True)
            print(profiles.host_table(several_runs, steps), file=file)


def main(scheduler: Connection) -> None:
    """Each message is a state and figures for the row."""
    case, profile = scheduler.recv()
    try:
        work, runner, figures = prepare(case)
        scheduler.send(("ready", figures))
        scheduler.recv()
        for figures in measure(work, runner, profile):
            scheduler.send(("timing", figures))
    except Exception as error:
        traceback.print_exc()
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        scheduler.send(("ended", {"failure": summary}))
    else:
        scheduler.send(("ended", {}))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
